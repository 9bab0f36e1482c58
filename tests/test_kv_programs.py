"""The example on tiny models, and the soak and the benchmark at a small size."""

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

# One process imports transformers for all three runs. In the last, layers are let go without being written.
RUNS = """
import sys
from examples import disaggregated_serving as example

arguments = ["--model", sys.argv[1], "--max-new-tokens", "12", "--prompts", " ".join(map(str, range(2, 55))), "17 4"]
example.transformers.GptOssForCausalLM
print("status", example.main(arguments), flush=True)
print("status", example.main([*arguments, "--ranks", "2"]), flush=True)
example.SendingCache.update = lambda self, keys, values, layer, *args, **keywords: (
    self.transfer.layer_done(layer) or (keys, values)
)
print("status", example.main(arguments), flush=True)
"""


def run(*arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240
    )


def test_a_sliding_window_model_generates_the_same_tokens_also_with_its_experts_split(tmp_path):
    path = Path(save_model("gpt_oss", tmp_path)) / "config.json"
    config = json.loads(path.read_text())
    assert config["layer_types"] == ["sliding_attention", "full_attention"]
    path.write_text(json.dumps(config | {"sliding_window": 8}))
    result = run("-c", RUNS, tmp_path)
    assert re.findall(r"status (\d)", result.stdout) == ["0", "0", "1"], result.stdout + result.stderr
    whole, split, broken, _ = re.split(r"status \d\n", result.stdout)
    assert "53 tokens came as 6 blocks" in whole  # 4 of the full layer, and 2 of the sliding one
    assert whole.count("are the same as") == 2 and sorted(whole.splitlines()) == sorted(split.splitlines())
    assert "DIFFER" in broken


@pytest.mark.parametrize("link, num_requests, num_kills", [("auto", 10000, 12), ("nixl", 1000, 2)])
def test_random_cancels_and_kills_leave_the_pool_full_and_memory_flat(link, num_requests, num_kills):
    figures = json.loads(run("benchmarks/kv_soak.py", str(num_requests), str(num_kills), link).stdout.splitlines()[-1])
    assert figures["done"] > 0.7 * num_requests and figures["cancelled"] and figures["failed"]
    assert figures["done"] + figures["cancelled"] + figures["failed"] == num_requests
    assert figures["pages missing"] == 0 and figures["descriptor growth"] <= 0 and figures["memory growth, MiB"] < 8


def test_the_benchmark_checks_every_contender_and_its_targets(tmp_path):
    options = "--parts", "one-host", "--cases", "320 x", "--mebibytes", "4", "--seconds", "0", "--check"
    result = run("benchmarks/kv_exchange.py", *options, "--json", tmp_path / "figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())["one-host"]
    ((_, measured, least),) = figures["targets"]
    assert [len(timings) for timings in figures["results"].values()] == [6]
    assert result.returncode == (measured < least), result.stderr
