"""The benchmarks, as users start them. They check their own results."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def _run(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("script", ["low_latency.py", "high_throughput.py"])
def test_cpu_benchmarks(script, tmp_path):
    figures = tmp_path / "figures.json"
    shape = "--shapes", "granite-1b", "--tokens", 3
    _run(f"benchmarks/{script}", *shape, "--seconds", 0.01, "--device", "cpu", "--json", figures)
    assert json.loads(figures.read_text())["results"]["granite-1b, T=3"].keys() > {"torch + MPI", "torch + gloo"}


def test_the_chart_is_drawn_from_the_benchmarks_figures(tmp_path):
    assert "survey" in _run("benchmarks/everything.py", "--help")
    timings = {name: {"median_us": us} for name, us in (("deep_ep_py", 4), ("torch + gloo", 900), ("torch + MPI", 50))}
    (tmp_path / "low_latency.json").write_text(json.dumps({"results": {"deepseek-v3, T=1": timings}}))
    _run("benchmarks/chart.py", tmp_path, tmp_path / "speed.svg")
    assert "12.5x torch + MPI" in (tmp_path / "speed.svg").read_text()


def test_an_mpi_communicator_instead_of_a_group():
    program = """
import torch
from mpi4py import MPI
from deep_ep_py import Buffer
from tests.cases import low_latency_trip
from tests.ranks import World

comm = MPI.COMM_WORLD
with Buffer(None, 0, 1 << 20, True, comm=comm, device="cpu") as buffer:
    low_latency_trip(World(comm.rank, comm.size, "native"), buffer)
    print("done" * (buffer.group is comm))
"""
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "3", sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).count("done") == 3


@pytest.mark.triton
def test_the_gpu_check_through_the_interpreter(tmp_path):
    assert "Every stage that ran has passed" in _run("benchmarks/gpu_check.py", "--out", tmp_path, "--interpret")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary["stages"][name] for name in ("first call", "timing", "suite")] == ["passed"] * 3
    assert len(summary["figures"]) == 5
