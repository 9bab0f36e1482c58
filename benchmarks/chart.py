"""Draws the README's chart from the figures that everything.py has saved.

python benchmarks/chart.py FOLDER FILE.svg
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    label: str
    source: str  # the file, then any key that leads to its "results"
    case: str  # the start of the input's name
    ours: str
    peers: tuple


BOTH = "torch + MPI", "torch + gloo"
JOBS = [
    Job("Low latency, 1 token", "low_latency", "deepseek-v3, T=1", "deep_ep_py", BOTH),
    Job("Low latency, 128 tokens", "low_latency", "deepseek-v3, T=128", "deep_ep_py", BOTH),
    Job("The same, with zero copy", "low_latency", "deepseek-v3, T=128", "zero copy", BOTH),
    Job("High throughput, 4,096 tokens", "high_throughput", "deepseek-v3, T=4096", "Buffer", BOTH),
    Job("Over TCP, 1 token", "multi_host", "deepseek-v3, T=1", "NIXL link", BOTH),
    Job("Over TCP, 128 tokens", "multi_host", "deepseek-v3, T=128", "NIXL link", BOTH),
    Job("Over TCP, 4,096 tokens", "multi_host", "deepseek-v3, T=4096", "NIXL link", BOTH),
    Job("Granite 1B, a decode step", "model", "decode step, batch 1", "deep_ep_py", ("all_to_all", "all_reduce")),
    Job(
        "KV hand-off, 17 MB", "kv_exchange one-host", "256 x 64 KiB", "deep_ep_py", ("NIXL", "NIXL, huge pages", "gloo")
    ),
    Job("Moving a DeepSeek-V3 expert", "experts", "deepseek-v3, 1 moved", "deep_ep_py", ("batch_isend_irecv",)),
]


def against_the_best_peer(folder, job):
    """The peer's time over ours, and its name. None if the job has not been timed."""
    name, *keys = job.source.split()
    if not (path := folder / f"{name}.json").exists():
        return None
    figures = json.loads(path.read_text())
    for key in keys:
        figures = figures[key]
    for case, timings in figures["results"].items():
        if case.partition(" (")[0] == job.case and job.ours in timings:
            peer = min(job.peers, key=lambda each: timings[each]["median_us"])
            return timings[peer]["median_us"] / timings[job.ours]["median_us"], peer
    return None


def draw(folder, path):
    import matplotlib.figure

    bars = {job.label: found for job in JOBS if (found := against_the_best_peer(folder, job))}
    figure = matplotlib.figure.Figure((8, 0.9 + 0.33 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), [ratio for ratio, _ in bars.values()], color="#2b6cb0", height=0.65)
    axes.bar_label(drawn, [f"{ratio:.1f}x {peer}" for ratio, peer in bars.values()], padding=4)
    axes.axvline(1, color="#999999", linewidth=1)
    axes.set_xlabel("Times as fast as the best peer, with two ranks on two CPU cores")
    axes.margins(x=0.3, y=0.02)
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
