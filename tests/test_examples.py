"""The examples and the model benchmark, under torchrun, at a tiny size."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny_models import save_model

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("granitemoe", tmp_path_factory.mktemp("model"))


def torchrun(script, *arguments, status=0):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run(
        [*launcher, "--nproc-per-node", "2", ROOT / script, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def decode(model, *arguments, status=0):
    prompts = "--prompts", "5 9 2 33 8", "17 4", "--max-new-tokens", "3", "7"
    output = torchrun("examples/moe_decode.py", "--model", model, *prompts, *arguments, status=status)
    assert re.findall(r"rank (\d): (\d) tokens", output) == [("0", "3"), ("1", "7")]
    return output


def test_decoding_with_texts_that_end_at_different_steps(model):
    assert "through the low-latency calls" in decode(model)


def test_decoding_fails_if_the_logits_differ(model):
    assert "by more than 0.0 times" in decode(model, "--calls", "high-throughput", "--tolerance", "0", status=1)


def test_training_follows_one_process():
    output = torchrun("examples/train_moe.py", "--steps", "21")
    losses = [tuple(map(float, pair)) for pair in re.findall(r"loss (\S+) on 2 ranks, (\S+) in one", output)]
    split, alone = zip(*losses, strict=True)
    assert len(split) == 3 and split[-1] < split[0] / 2
    assert split == pytest.approx(alone, rel=1e-3)


def test_model_benchmark_reports_every_contender(model, tmp_path):
    report = tmp_path / "report.json"
    torchrun("benchmarks/model.py", "--model", model, "--tokens", "2", "--seconds", "0", "--json", report)
    results = json.loads(report.read_text())["results"]
    assert [len(timings) for timings in results.values()] == [5, 5, 5]
