"""The example and the benchmark of expert exchange, under torchrun."""

import json
import re

import pytest

from tests.test_examples import torchrun

pytestmark = pytest.mark.native


def test_the_example_evens_out_the_load_and_keeps_every_bit():
    output = torchrun("examples/rebalance_experts.py")
    before, after = map(int, re.findall(r"have (\d+)% more", output))
    assert before > 30 and after <= 3 and "the same, bit for bit" in output


def test_the_example_fails_if_the_outputs_change():
    assert "output values changed" in torchrun("examples/rebalance_experts.py", "--forget-scales", status=1)


def test_the_benchmark_reports_its_targets(tmp_path):
    sizes = "--parts", "balance", "weights", "--loads", "10", "--layers", "tiny", "--seconds", "0"
    torchrun("benchmarks/experts.py", *sizes, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["results"]) == 2 and len(report["targets"]) == 1 + 3 * 10 + 2
