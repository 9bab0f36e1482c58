"""What a report says of a run. The terminal and the HTML page show the same sections."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deep_ep_py.text import Table, count, duration, rate, size
from deep_ep_py.trace.report.load import ExpertLoad
from deep_ep_py.trace.report.summary import Summary

PERCENTILES = (50, 90, 99, 99.9)
_NUM_BUSIEST = 5


class WaitMatrix(NamedTuple):
    rows: dict[int, list[int]]


class Section(NamedTuple):
    """Only the HTML page draws `picture`."""

    title: str
    items: list[str | Table]
    picture: ExpertLoad | WaitMatrix | None = None


def sections(summary: Summary) -> Iterator[Section]:
    yield Section(f"Run {summary.run.name}", [_overview(summary)])
    if summary.operations:
        yield _latency(summary)
    if summary.run.num_ranks > 1 and any(map(any, summary.waits.values())):
        yield _waiting(summary)
    for load in summary.loads.values():
        if load.by_expert().any():
            yield _skew(load, summary.rank_load(load.num_experts))
    yield from _transfers(summary, "KV transfers", "kv")
    yield from _transfers(summary, "Expert moves", "expert")
    if summary.failures:
        rows = [f"{r['at']}: rank {rank}, {r['op']}, {r['outcome']}: {r['error']}" for rank, r in summary.failures]
        yield Section("First failures", [row[:1000] for row in rows])


def _overview(summary: Summary) -> str:
    run = summary.run
    hosts = {series.host for series in run.series.values()}
    began = time.gmtime(min(series.unix_ns for series in run.series.values()) // 10**9)
    return (
        f"{count(run.num_ranks, 'rank')} on {count(len(hosts), 'host')}, "
        f"opened at {time.strftime('%Y-%m-%d %H:%M:%S', began)} UTC. "
        f"{count(summary.num_records, 'operation')} in {duration(summary.span_ns)}"
        + (f", and {summary.num_dropped:,} more that the recorder dropped." if summary.num_dropped else ".")
    )


def _latency(summary: Summary) -> Section:
    rows, notes = [], []
    for name, operation in sorted(summary.operations.items()):
        if (times := operation.latencies).count:
            marks = *map(times.percentile, PERCENTILES), times.max_ns
            rows.append([name, f"{times.count:,}", *map(duration, marks)])
        if operation.outcomes:
            notes.append(f"{name}: {', '.join(f'{n:,} {word}' for word, n in operation.outcomes.most_common())}.")
    headings = ["operation", "ok", *(f"p{percent}" for percent in PERCENTILES), "max"]
    return Section("Latency", [*[Table(headings, rows)] * bool(rows), *notes])


def _waiting(summary: Summary) -> Section:
    verdict = "No rank stands out as the one that the others wait for."
    if slow := summary.straggler():
        series = summary.run.series.get(slow.rank)
        verdict = (
            f"The others wait for rank {slow.rank}{f' on {series.host}' if series else ''}: "
            f"{duration(slow.waited_ns)}, which is {slow.share:.0%} of all waiting. "
            f"It came last in {slow.share_of_calls:.0%} of their calls that waited."
        )
    totals = summary.waited_for()
    worst = sorted(range(len(totals)), key=lambda rank: -totals[rank])[:8]
    rows = [
        [str(rank), duration(totals[rank]), duration(summary.idle_ns[rank]) if rank in summary.waits else "no log"]
        for rank in worst
    ]
    return Section("Waiting", [verdict, Table(["rank", "others waited", "it waited"], rows)], WaitMatrix(summary.waits))


def _skew(load: ExpertLoad, by_rank: np.ndarray) -> Section:
    picks = load.by_expert()
    busiest = np.argsort(-picks, kind="stable")[:_NUM_BUSIEST]
    verdict = (
        f"Expert {busiest[0]} has {picks.max() / picks.mean():.2f} times the mean load, and "
        f"{np.count_nonzero(picks == 0):,} of {load.num_experts:,} experts have none."
    )
    if by_rank.any():
        verdict += f" Rank {by_rank.argmax()} receives {by_rank.max() / by_rank.mean():.2f} times the mean of picks."
    rows = [[str(expert), f"{picks[expert]:,}", f"{picks[expert] / picks.sum():.1%}"] for expert in busiest]
    return Section("Expert skew", [verdict, Table(["expert", "picks", "share"], rows)], load)


def _transfers(summary: Summary, title: str, word: str) -> Iterator[Section]:
    rows = [
        [
            name,
            f"{each.latencies.count:,}",
            size(each.num_bytes),
            rate(each.num_bytes, each.latencies.total_ns),
            rate(each.num_bytes, each.last_ns - each.first_ns),
        ]
        for name, each in sorted(summary.operations.items())
        if word in name and each.num_bytes
    ]
    if rows:
        yield Section(title, [Table(["operation", "ok", "bytes", "rate of one", "rate over the run"], rows)])
