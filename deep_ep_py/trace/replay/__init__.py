"""`deep-ep trace replay`"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from deep_ep_py import launch
from deep_ep_py.options import Options
from deep_ep_py.progress import progress_bar
from deep_ep_py.text import Table, count, duration, rate
from deep_ep_py.trace.latencies import Latencies
from deep_ep_py.trace.reader import Problems, blaming, find_runs, size_of
from deep_ep_py.trace.replay import mooncake, player, transfers
from deep_ep_py.trace.replay.stage import Settings, Stage


def replay(
    source: Path,
    only: str | None = None,
    *,
    is_paced: bool = False,
    is_checked: bool = True,
    device: str | None = None,
    cache_shape: mooncake.CacheShape | None = None,
    **overrides: Any,
) -> bool:
    """Repeats each run in `source`, or a Mooncake trace, and prints how it went. Returns whether all was right.

    `overrides` are settings of `Options`. They win over `DEEP_EP_*` variables, which win over what was recorded.
    """
    options = Options.load(**{"trace_dir": None, **overrides})

    def settle(about: Any) -> Settings:
        """The recorded link and kernels hold only on the recorded kind of device."""
        about = about if isinstance(about, dict) else {}
        place = device or ("cuda" if about.get("device") == "cuda" and torch.cuda.device_count() else "cpu")
        names = [name for name in ("kernels", "link") if name not in overrides and getattr(options, name) == "auto"]
        recorded = {name: about.get(name, "auto") for name in names if place == about.get("device")}
        chosen = dataclasses.replace(options, **recorded)
        return Settings(options=chosen, device=place, is_paced=is_paced, is_checked=is_checked)

    if mooncake.is_mooncake(source):
        args = source, cache_shape or mooncake.CacheShape()
        return _perform(f"Mooncake trace {source}", mooncake.play, args, 2, size_of(source), settle({}))

    problems, is_right = Problems(), True
    runs = find_runs(source, problems, only)
    for run in runs:
        if missing := run.missing_ranks():
            problems.add(*missing)
        title, state = f"Run {run.name}", run.first.state
        with blaming(run.first.start, "use the recorded settings"):
            settings = settle(state.get("kv_cache") or state.get("buffer"))
        if run.job is not None:
            for pairing in transfers.pairings(run, runs):
                is_right &= _perform(
                    title, transfers.play, (pairing,), sum(pairing.sizes), run.first.num_bytes, settings
                )
        elif "buffer" in state:
            is_right &= _perform(title, player.play, (run,), run.num_ranks, run.num_bytes, settings)
        else:
            problems.add(run.first.start, "the run is left out, as it declares neither a buffer nor a KV cache")
    launch.say(*problems.lines())
    return is_right


def _perform(title: str, play: Callable, args: tuple, num_ranks: int, num_bytes: int, settings: Settings) -> bool:
    timeout_secs = settings.options.timeout_secs
    results = launch.on_ranks(_on_rank, (play, args, num_bytes, settings), num_ranks, settings.device, timeout_secs)
    kernels = "Triton" if settings.device == "cuda" or settings.options.kernels == "triton" else "native"
    pace = "at the recorded pace" if settings.is_paced else "at full speed"
    links = " and ".join(sorted({link for result in results for link in result["links"]})) or "no link"
    about = f"{count(num_ranks, 'rank')} on {settings.device}, {kernels} kernels, over {links}, {pace}"
    launch.say(f"== {title}", about, _comparison(results), *_remarks(results, settings), "")
    return not any(result["num_wrong"] for result in results)


def _on_rank(play: Callable, args: tuple, num_bytes: int, settings: Settings) -> dict[str, Any]:
    stage = Stage(settings)
    with progress_bar(num_bytes, stage.rank == 0) as bar:
        play(stage, bar.update, *args)
    return stage.finish()


def _comparison(results: list[dict[str, Any]]) -> Table | str:
    times: dict[str, dict[str, Latencies]] = defaultdict(lambda: defaultdict(Latencies))
    for result in results:
        for op, kinds in result["times"].items():
            for kind, dumped in kinds.items():
                times[op][kind].merge(dumped)
    rows = []
    for op, kinds in sorted(times.items()):
        ours, theirs = kinds["replayed"], kinds["recorded"]
        num_bytes = sum(each["bytes"].get(op, 0) for each in results)
        row = [op, f"{ours.count:,}", duration(ours.percentile(50)), duration(ours.percentile(99))]
        row.append(rate(num_bytes, ours.total_ns) if num_bytes else "")
        if theirs.count:
            marks = theirs.percentile(50), theirs.percentile(99), kinds["working"].percentile(50)
            row += [*map(duration, marks), f"{ours.percentile(50) / max(marks[0], 1):.2f}"]
        rows.append(row)
    headings = ["operation", "count", "p50", "p99", "rate", "recorded p50", "p99", "p50 less waits", "p50 ratio"]
    if not rows:
        return "Nothing to repeat."
    columns = [column for column in itertools.zip_longest(headings, *rows, fillvalue="") if any(column[1:])]
    first, *others = zip(*columns, strict=True)
    return Table(first, others)


def _remarks(results: list[dict[str, Any]], settings: Settings) -> list[str]:
    left_out = sum((Counter(result["left_out"]) for result in results), Counter())
    lines = [*results[0]["problems"], *(f"Left out: {number:,} {what}." for what, number in left_out.most_common(20))]
    for rank, result in enumerate(results):
        if result["stand_ins"]:
            lines.append(
                f"Rank {rank} has no record of {count(result['stand_ins'], 'call')}, and sent no tokens there."
            )
        lines += result["remarks"] + result["wrong"][:10]
    if settings.is_paced:
        lines.append(f"The replay fell at most {duration(max(result['lag_ns'] for result in results))} behind.")
    num_checks, num_wrong = (sum(result[name] for result in results) for name in ("num_checks", "num_wrong"))
    verdict = f"{num_wrong:,} WRONG" if num_wrong else "all right"
    return [*lines, f"Checked {count(num_checks, 'result')}: {verdict}." if num_checks else "No result was checked."]
