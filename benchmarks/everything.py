"""Runs every CPU benchmark, saves their figures and tables, and draws the README's chart. It takes about half an hour.

The real model is a 2.5 GB download. The soak has a command of its own, and so has the GPU check.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import chart

HERE = Path(__file__).resolve().parent
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
TWO_CALLS = ["--only", "fp8", "by rank"]
RUNS = {
    "low_latency": [HERE / "low_latency.py", "--device", "cpu", "--real-routing"],
    "high_throughput": [HERE / "high_throughput.py", "--device", "cpu"],
    "survey": [HERE / "survey.py"],
    "threads": [HERE / "survey.py", "--ranks", "1", *TWO_CALLS],
    "eight_ranks": [HERE / "survey.py", "--ranks", "8", "--sizes", "small", "usual", *TWO_CALLS],
    "basics": [HERE / "basics.py"],
    "model": [*TORCHRUN, HERE / "model.py"],
    "multi_host": [HERE / "multi_host.py"],
    "network_bytes": [HERE / "multi_host.py", "--count-bytes"],
    "kv_exchange": [HERE / "kv_exchange.py"],
    "experts": [HERE / "experts.py", "--real-routing"],
    "tracing": [HERE / "tracing.py"],
    "tracing_reading": [*TORCHRUN, HERE / "tracing_reading.py"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), help="keep the others' earlier figures")
    parser.add_argument("--out", type=Path, default=HERE.parent / "build/figures")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs/speed.svg")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.only:
        figures = args.out / f"{name}.json"
        figures.unlink(missing_ok=True)
        print(f"\n{name}", flush=True)
        done = subprocess.run([sys.executable, *RUNS[name], "--json", figures], stdout=subprocess.PIPE, text=True)
        figures.with_suffix(".md").write_text(done.stdout)
        print(done.stdout, end="")
        failed += [name] * bool(done.returncode)
    chart.draw(args.out, args.chart)
    sys.exit(f"These could not run: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
