"""`deep-ep check`, and the command itself."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

from benchmarks import hosts
from deep_ep_py import cli
from tests.ranks import on_ranks
from tests.traced import SAMPLE, command

_ROOT = Path(__file__).parent.parent
_SPEED = r" +[\d.]+ [num]?s +[\d.]+ [kMG]?B/s\n"


def test_the_installed_command_is_main():
    scripts = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts == {"deep-ep": f"{cli.__name__}:{cli.main.__name__}"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_check_on_two_local_ranks(capsys, device):
    status, printed = command(capsys, "check", "--device", device)
    assert status == 0 and "2 ranks on 1 host" in printed and "Dispatch and combine are right" in printed
    assert re.search(r"\n0-1 .* (shared memory|CUDA IPC)" + _SPEED, printed)


@on_ranks(2, backends=["native"])
def test_check_says_why_a_link_is_slow_and_what_to_install(world):
    world.split_into((0, 1))
    os.environ.update(RANK=str(world.rank), WORLD_SIZE="2", MASTER_ADDR="localhost")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert cli.main(["check", "--device", "cpu"]) == 0
    advice = r"\nRanks 0, 1: .*needs nixl.*pip install nixl"
    assert not printed.getvalue() if world.rank else re.search(" torch" + _SPEED + advice, printed.getvalue())


@pytest.mark.network
def test_check_under_torchrun_on_two_hosts(capfd):
    use_namespaces = hosts.can_make_namespaces()
    arguments = ["-m", "deep_ep_py", "check", "--device", "cpu"]
    assert hosts.run_on_hosts((2, 1), arguments, 200, use_namespaces, cwd=_ROOT) == [0, 0]
    printed = capfd.readouterr().out
    assert printed.count("Dispatch and combine are right") == 1
    assert re.findall(r"^(\d-\d) .*" + _SPEED, printed, re.MULTILINE) == ["0-1", "0-2", "1-2"]
    assert not use_namespaces or printed.count("shared memory  ") == 1


@pytest.mark.parametrize(
    ("words", "variable", "message"),
    [
        (["--link", "nvshmem", "--device", "cpu"], "", "link is 'nvshmem'"),
        (["--ranks", "1000"], "", "Use torchrun"),
        ([], "soon", r"In \$DEEP_EP_TIMEOUT_SECS: timeout_secs is 'soon'"),
    ],
)
def test_what_cannot_run_is_one_line(capsys, monkeypatch, words, variable, message):
    monkeypatch.setenv("DEEP_EP_TIMEOUT_SECS", variable)
    status, printed = command(capsys, "check", *words)
    assert status == 2 and re.fullmatch(f"deep-ep: .*{message}.*\n", printed)


def test_no_rank_outlives_a_killed_command(tmp_path):
    for path in SAMPLE.glob("*.jsonl"):  # the same calls, but for minutes
        (tmp_path / path.name).write_text(re.sub(r'("start_ns":\d+)', r"\g<1>00000", path.read_text()))
    words = ["trace", "replay", tmp_path, "--pace", "recorded", "--record", tmp_path / "again"]
    with subprocess.Popen([sys.executable, "-m", "deep_ep_py", *words], cwd=_ROOT, stdout=subprocess.PIPE) as process:
        while not (tmp_path / "again").exists() and process.poll() is None:
            time.sleep(0.02)
        os.kill(process.pid, signal.SIGKILL)
        assert process.communicate(timeout=20)[0] == b""  # it returns once every rank has closed the pipe


def test_check_needs_no_extra_and_the_other_commands_say_what_to_install():
    hidden = ["tqdm", "triton", "nixl", "nvshmem", "transformers", "mpi4py"]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({hidden}))
import deep_ep_py.check, deep_ep_py.kv, deep_ep_py.nn
from deep_ep_py.cli import main
print(main(["check", "--device", "cpu"]), main(["trace", "report", "tests/trace_v1"]))
deep_ep_py.nn.register_with_transformers()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=_ROOT, capture_output=True, text=True)
    assert done.stdout.endswith("0 2\n"), done.stderr
    assert "Run: pip install tqdm" in done.stderr and "Run: pip install transformers accelerate" in done.stderr
