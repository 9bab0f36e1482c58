"""Times a report and a replay of a short and of a long log, and compares their peak memory.

torchrun --standalone --nproc-per-node 2 benchmarks/tracing_reading.py
"""

import contextlib
import ctypes
import io
import re
import sys
import tempfile
import time
from pathlib import Path

import harness
import torch.distributed as dist
import tracing
import workloads

from deep_ep_py import Options, launch
from deep_ep_py.trace.replay import replay
from deep_ep_py.trace.report import report

MOST_GROWTH_MB = 10


def record(ranks, folder, num_records):
    make = tracing.trip_maker(ranks, "low-latency", workloads.SHAPES[ranks.args.shape], ranks.args.tokens)
    buffer, trip = make(Options.load(trace_dir=folder))
    with buffer:
        for index in range(num_records // 2 // ranks.size):
            trip(index)


def measure(action):
    """Seconds, and this process's peak megabytes."""
    dist.barrier()
    ctypes.CDLL(None).malloc_trim(0)  # or what the recording freed would hide any growth
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        action()
    secs = time.perf_counter() - start
    return secs, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--records", nargs=2, type=int, default=[10_000, 1_000_000], help="over all ranks")
    parser.add_argument("--shape", choices=workloads.SHAPES, default="deepseek-v3")
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument(
        "--actions", nargs="+", choices=["report", "timeline", "replay"], default=["report", "timeline", "replay"]
    )
    args = parser.parse_args()
    if not launch.is_under_torchrun():
        sys.exit(__doc__)
    ranks, targets = harness.Ranks(args), []
    with tempfile.TemporaryDirectory() as own:
        root = Path(launch.gather(own)[0])
        actions = {
            "report": lambda logs: ranks.rank or report(logs, html=root / "report.html"),
            "timeline": lambda logs: ranks.rank or report(logs, perfetto=root / "timeline.json"),
            "replay": lambda logs: replay(logs) or sys.exit("The replay found a wrong result."),
        }
        for count in args.records:
            record(ranks, root / str(count), count)
        for name in args.actions:
            peaks = []
            for count in args.records:
                secs, peak = measure(lambda name=name, count=count: actions[name](root / str(count)))
                peaks.append(peak)
                if ranks.rank == 0:
                    on_disk = sum(path.stat().st_size for path in (root / str(count)).iterdir()) / 1e6
                    print(f"{name} of {count:,} records ({on_disk:.1f} MB): {secs:.2f} s, peak {peak:.1f} MB")
            targets.append(
                (f"{name}, MB of growth to spare of {MOST_GROWTH_MB}", MOST_GROWTH_MB + peaks[0] - peaks[1], 0)
            )
        dist.barrier()
    ranks.finish({}, targets)


if __name__ == "__main__":
    main()
