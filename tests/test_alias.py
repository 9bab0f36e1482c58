"""The name `deep_ep`, in new interpreters."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROBE = "import importlib.util; print(importlib.util.find_spec('deep_ep') is not None)"
IDENTIFY = "import deep_ep, deep_ep.utils; print(deep_ep.Buffer.__module__, deep_ep.utils.EventHandle.__module__)"
OURS, THEIRS = "deep_ep_py.buffer deep_ep_py.events", "deep_ep deep_ep.utils"


class Environment:
    """A scratch Python environment that borrows this one's packages, but none of its `.pth` files."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, (self.packages,) = folder, folder.glob("lib/python*/site-packages")
        (self.packages / "borrowed.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")

    def run(self, *arguments, status=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "bin/python", *arguments]
        result = subprocess.run(command, env=variables, cwd=self.folder, capture_output=True, text=True, timeout=120)
        assert result.returncode == status, result.stderr
        return (result.stderr if status else result.stdout).strip()

    def install_deep_ep(self):
        """Another package of that name."""
        (self.packages / "deep_ep").mkdir(exist_ok=True)
        (self.packages / "deep_ep/__init__.py").write_text("class Buffer: pass")
        (self.packages / "deep_ep/utils.py").write_text("class EventHandle: pass")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_enable_holds_in_workers(environment):
    (environment.folder / "main.py").write_text(f"""
import multiprocessing, subprocess, sys
if __name__ == "__main__":
    from deep_ep_py import alias
    {PROBE}
    alias.enable()
    {PROBE}
    {IDENTIFY}
    sys.stdout.flush()
    worker = multiprocessing.get_context("spawn").Process(target=exec, args=({IDENTIFY!r},))
    worker.start()
    worker.join()
    subprocess.run([sys.executable, "-c", {IDENTIFY!r}])
""")
    assert environment.run("main.py").splitlines() == ["False", "True", OURS, OURS, OURS]


def test_install_lasts_until_uninstall(environment):
    (environment.packages / "deep_ep").mkdir()  # as pip may leave behind
    before = set(environment.packages.iterdir())
    environment.run("-m", "deep_ep_py.alias", "install")
    assert environment.run("-c", IDENTIFY) == OURS
    environment.install_deep_ep()
    assert environment.run("-c", IDENTIFY) == THEIRS
    environment.run("-m", "deep_ep_py.alias", "uninstall")
    assert set(environment.packages.iterdir()) == before


def test_an_installed_deep_ep_keeps_its_name(environment):
    environment.install_deep_ep()
    assert "The name deep_ep belongs to" in environment.run("-m", "deep_ep_py.alias", "install", status=1)
    assert "belongs to" in environment.run("-c", "from deep_ep_py import alias; alias.enable()", status=1)
    # Even with our folder ahead of it, as in a worker that inherited PYTHONPATH from another environment.
    ahead = f"import sys; sys.path.insert(0, {str(ROOT / 'deep_ep_py/alias/path')!r}); "
    assert environment.run("-c", ahead + IDENTIFY) == THEIRS
