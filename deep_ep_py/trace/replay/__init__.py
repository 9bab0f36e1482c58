"""`deep-ep trace replay`"""

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from deep_ep_py import launch
from deep_ep_py.options import Options
from deep_ep_py.progress import progress_bar
from deep_ep_py.text import Table, count, duration, printable, rate
from deep_ep_py.trace.latencies import Latencies
from deep_ep_py.trace.reader import BAD_VALUE, Problems, Run, TraceError, find_runs
from deep_ep_py.trace.replay.player import Player
from deep_ep_py.trace.replay.stage import Settings, Stage

_MAX_LOCAL_RANKS = 64


def replay(
    source: Path,
    only: str | None = None,
    *,
    is_paced: bool = False,
    is_checked: bool = True,
    device: str | None = None,
    **overrides: Any,
) -> bool:
    """Repeats each run in `source`, and prints how it went. Returns whether every result was right.

    `overrides` are settings of `Options`. They win over `DEEP_EP_*` variables, which win over what was recorded.
    """
    options = Options.load(**{"trace_dir": None, **overrides})
    problems, is_right = Problems(), True
    for run in find_runs(source, problems, only):
        if missing := run.missing_ranks():
            problems.add(*missing)
        if run.num_ranks > _MAX_LOCAL_RANKS and not launch.is_under_torchrun():
            raise TraceError(f"Run {run.name} has {run.num_ranks} ranks. Above {_MAX_LOCAL_RANKS}, use torchrun.")
        about = _first_state(run)
        settings = _settle(about.get("buffer", {}), options, device, overrides)
        settings = dataclasses.replace(settings, is_paced=is_paced, is_checked=is_checked)
        is_right &= _perform(f"Run {run.name}", _play_run, (run, about), run.num_ranks, run.num_bytes, settings)
    _say(*problems.lines())
    return is_right


def _first_state(run: Run) -> dict[str, Any]:
    states = {}
    for record in run.series[min(run.series)].records(Problems()):
        if record["op"] != "state":
            break
        if isinstance(record.get("name"), str) and isinstance(record.get("value"), dict):
            states[record["name"]] = record["value"]
    return states


def _settle(about: dict[str, Any], options: Options, device: str | None, overrides: dict[str, Any]) -> Settings:
    """The recorded link and kernels hold only on the recorded kind of device."""
    device = device or ("cuda" if about.get("device") == "cuda" and torch.cuda.device_count() else "cpu")
    names = [name for name in ("kernels", "link") if name not in overrides and getattr(options, name) == "auto"]
    if device == about.get("device"):
        options = dataclasses.replace(options, **{name: about.get(name, "auto") for name in names})
    return Settings(options=options, device=device)


def _play_run(stage: Stage, on_read: Callable[[int], object], run: Run, about: dict[str, Any]) -> None:
    try:
        player = Player(stage, run, about["buffer"])
    except BAD_VALUE as error:
        raise TraceError(f"{run.series[min(run.series)].start}: cannot build the recorded buffer: {error}") from None
    player.play(on_read)


def _perform(title: str, play: Callable, args: tuple, num_ranks: int, num_bytes: int, settings: Settings) -> bool:
    timeout_secs = settings.options.timeout_secs
    results = launch.on_ranks(_on_rank, (play, args, num_bytes, settings), num_ranks, settings.device, timeout_secs)
    kernels = "Triton" if settings.device == "cuda" or settings.options.kernels == "triton" else "native"
    pace = "at the recorded pace" if settings.is_paced else "at full speed"
    about = f"{count(num_ranks, 'rank')} on {settings.device}", f"{kernels} kernels", *results[0]["notes"], pace
    _say(f"== {title}", ", ".join(about), _comparison(results), *_remarks(results, settings), "")
    return not any(result["num_wrong"] for result in results)


def _on_rank(play: Callable, args: tuple, num_bytes: int, settings: Settings) -> dict[str, Any]:
    if settings.device == "cpu" and settings.options.kernels == "triton":
        os.environ["TRITON_INTERPRET"] = "1"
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
        ours, theirs, num_bytes = (
            kinds["replayed"],
            kinds["recorded"],
            sum(each["bytes"].get(op, 0) for each in results),
        )
        row = [op, f"{ours.count:,}", duration(ours.percentile(50)), duration(ours.percentile(99))]
        row.append(rate(num_bytes, ours.total_ns) if num_bytes else "")
        if theirs.count:
            marks = theirs.percentile(50), theirs.percentile(99), kinds["working"].percentile(50)
            row += [*map(duration, marks), f"{ours.percentile(50) / max(marks[0], 1):.2f}"]
        rows.append(row)
    headings = ["operation", "count", "p50", "p99", "rate", "recorded p50", "p99", "p50 less waits", "p50 ratio"]
    width = max(map(len, rows), default=0)
    return Table(headings[:width], [row + [""] * (width - len(row)) for row in rows]) if rows else "Nothing to repeat."


def _remarks(results: list[dict[str, Any]], settings: Settings) -> list[str]:
    left_out = sum((Counter(result["left_out"]) for result in results), Counter())
    lines = [*results[0]["problems"], *(f"Left out: {number:,} {what}." for what, number in left_out.most_common(20))]
    for rank, result in enumerate(results):
        if result["stand_ins"]:
            lines.append(
                f"Rank {rank} has no record of {count(result['stand_ins'], 'call')}, and sent no tokens there."
            )
        lines += result["wrong"][:10]
    if settings.is_paced:
        lines.append(f"The replay fell at most {duration(max(result['lag_ns'] for result in results))} behind.")
    num_checks, num_wrong = (sum(result[name] for result in results) for name in ("num_checks", "num_wrong"))
    verdict = f"{num_wrong:,} WRONG" if num_wrong else "all right"
    return [*lines, f"Checked {count(num_checks, 'result')}: {verdict}." if num_checks else "No result was checked."]


def _say(*items: str | Table) -> None:
    if items and launch.is_first_rank():
        print(*(item if isinstance(item, Table) else printable(item) for item in items), sep="\n", flush=True)
