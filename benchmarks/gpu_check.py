"""Checks and times everything on a GPU, within 8 minutes and with no network. It goes on past a failure.

python benchmarks/gpu_check.py --out DIR
python benchmarks/gpu_check.py --out DIR --interpret      the same stages, small, through Triton's interpreter
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SMALL_TEST = "test_out_may_overlap_the_rows"
KV_TESTS = ["tests/test_kv_gpu.py", "tests/test_kv_transfers.py"]
SUITE = [f"--ignore={path}" for path in ("tests/test_megatron.py", *KV_TESTS)]  # Megatron's downloads a wheel
FIGURES = {"figures": "timing.json", "kv figures": "kv_timing.json"}
TOTAL_SECS = 465


class Stage(NamedTuple):
    name: str
    limit_secs: float
    commands: list  # they run at the same time
    env: dict | None = None
    skipped: str = ""


def suite_shards(marker, selection):
    """The tests are mostly waiting for the compiler, so several run at once."""
    listing = subprocess.run(
        [*PYTEST, "--collect-only", "-m", marker, *selection], cwd=ROOT, capture_output=True, text=True
    )
    tests = [line for line in listing.stdout.splitlines() if "::" in line]
    num_shards = min(len(tests), max(1, len(os.sched_getaffinity(0)) // 2))
    if listing.returncode:
        return [[*PYTEST, "-m", marker, *selection]]  # its log will say why
    return [[*PYTEST, *tests[shard::num_shards]] for shard in range(num_shards)]


def stages(out, interpret):
    marker = "triton" if interpret else "cuda"
    small = [*PYTEST, "-m", marker, "tests/test_low_latency.py", "-k", SMALL_TEST]
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    no_gpu = "needs a GPU" if interpret else ""
    return [
        Stage("first call", 50, [small]),
        Stage(
            "timing",
            120,
            [[sys.executable, "benchmarks/gpu_kernels.py", "--json", str(out / "timing.json")]],
            {"TRITON_INTERPRET": "1"} if interpret else None,
        ),
        Stage(
            "kv timing",
            30,
            [[sys.executable, "benchmarks/gpu_pages.py", "--json", str(out / "kv_timing.json")]],
            {"TRITON_INTERPRET": "1"} if interpret else None,
        ),
        Stage("kv exchange", 70, [] if interpret else suite_shards(marker, KV_TESTS), None, no_gpu),
        Stage(
            "suite", 240, suite_shards(marker, ["tests/test_protocol.py", "-k", "attributes"] if interpret else SUITE)
        ),
        Stage(
            "nvshmem",
            50,
            [[*PYTEST, "-m", marker, "tests/test_protocol.py", "-k", "cleaning or both_buffers"]],
            {"DEEP_EP_LINK": "nvshmem", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo"},
            no_gpu or ("" if importlib.util.find_spec("nvshmem") else "nvshmem4py is not installed"),
        ),
        Stage(
            "compute-sanitizer",
            50,
            [[sanitizer, "--target-processes", "all", "--error-exitcode", "1", *small]],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # each tensor is then an allocation, with bounds of its own
            no_gpu or ("" if sanitizer else "it is not installed"),
        ),
    ]


def run(stage, out, limit_secs):
    """Returns the outcome. Each command's output goes to a log in `out`."""
    deadline, processes = time.monotonic() + limit_secs, []
    try:
        for index, command in enumerate(stage.commands):
            with open(out / f"{stage.name.replace(' ', '_')}.{index}.log", "w") as log:
                env = os.environ | (stage.env or {})
                processes.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0))
        codes = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
        return "failed" if any(codes) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for logs and figures")
    parser.add_argument("--interpret", action="store_true")
    args = parser.parse_args()
    deadline, out = time.monotonic() + TOTAL_SECS, args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name in FIGURES.values():
        (out / name).unlink(missing_ok=True)
    outcomes = {}
    for stage in stages(out, args.interpret):
        start = time.monotonic()
        outcome = (
            f"skipped: {stage.skipped}" if stage.skipped else run(stage, out, min(stage.limit_secs, deadline - start))
        )
        outcomes[stage.name] = outcome
        print(f"{stage.name}: {outcome} ({time.monotonic() - start:.0f} s)", flush=True)

    figures = {key: json.loads((out / name).read_text()) for key, name in FIGURES.items() if (out / name).exists()}
    (out / "summary.json").write_text(json.dumps({"stages": outcomes, **figures}, indent=2))
    print(
        "\nInterpreted, so these times mean nothing:" if args.interpret else "\nKernels alone, without NVLink or RDMA:"
    )
    for name, value in (item for each in figures.values() for item in each.items()):
        print(f"  {name}: {value:.2f}")
    bad = [name for name, outcome in outcomes.items() if outcome in ("failed", "timed out")]
    print(f"Not passed: {', '.join(bad)}. The logs are in {out}." if bad else "Every stage that ran has passed.")
    sys.exit(bool(bad))


if __name__ == "__main__":
    main()
