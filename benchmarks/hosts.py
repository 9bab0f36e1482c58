"""Several hosts on one machine, each with its own torchrun agent.

A host is a network and a PID namespace, and a bridge joins them. Where namespaces cannot be made, the agents share
loopback and every peer is forced onto the torch link.
"""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time

_ISOLATE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def _namespace(name):
    _ip("netns", "add", name)
    try:
        yield name
    finally:
        _ip("netns", "delete", name)


def can_make_namespaces():
    try:
        with _namespace(f"deep-ep-{secrets.token_hex(4)}") as name:
            _ip("netns", "exec", name, *_ISOLATE, "true")
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def _only(interface):
    """Left to itself, UCX would find that the hosts can share memory."""
    return [f"GLOO_SOCKET_IFNAME={interface}", f"UCX_NET_DEVICES={interface}", "UCX_TLS=tcp"]


def bridged_namespaces(stack, count):
    """Returns their names. Each has an `eth0`, and they last until `stack` closes."""
    prefix = f"deep-ep-{secrets.token_hex(4)}"
    switch = stack.enter_context(_namespace(prefix))
    _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
    names = []
    for index in range(count):
        host = stack.enter_context(_namespace(f"{prefix}-{index}"))
        _ip("-n", switch, "link", "add", f"port{index}", "type", "veth", "peer", "name", "eth0", "netns", host)
        _ip("-n", switch, "link", "set", f"port{index}", "master", "bridge0", "up")
        _ip("-n", host, "address", "add", f"10.77.0.{index + 1}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            _ip("-n", host, "link", "set", device, "up")
        names.append(host)
    return names


def _bridged_hosts(stack, count):
    """Returns, for each host, the start of a command that runs on it; and the first host's address and a port."""
    commands = [
        ["ip", "netns", "exec", name, *_ISOLATE, "env", *_only("eth0")] for name in bridged_namespaces(stack, count)
    ]
    return commands, "10.77.0.1", 29500  # the port is free, as the namespace is new


def cut_off(namespace):
    _ip("-n", namespace, "link", "set", "eth0", "down")


def _loopback_hosts(count):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return [["env", *_only("lo"), f"DEEP_EP_LINK={os.environ.get('DEEP_EP_LINK', 'torch')}"]] * count, "127.0.0.1", port


def run_on_hosts(ranks_per_host, arguments, timeout_secs, use_namespaces, **popen):
    """Runs `torchrun *arguments` on each host. Returns the agents' exit codes."""
    count = len(ranks_per_host)
    with contextlib.ExitStack() as stack:
        commands, address, port = _bridged_hosts(stack, count) if use_namespaces else _loopback_hosts(count)
        agents = []
        for index, (command, num_ranks) in enumerate(zip(commands, ranks_per_host, strict=True)):
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={count}", f"--node-rank={index}"]
            torchrun += [f"--nproc-per-node={num_ranks}", f"--master-addr={address}", f"--master-port={port}"]
            agents.append(subprocess.Popen([*command, *torchrun, *arguments], process_group=0, **popen))
            stack.callback(_end, agents[-1], signal.SIGKILL if use_namespaces else signal.SIGTERM)
        deadline = time.monotonic() + timeout_secs
        return [agent.wait(deadline - time.monotonic()) for agent in agents]


def run_mpi_on_hosts(mpiexec, count, program, use_namespaces):
    """Runs `program` as one MPI rank on each host, with MPI on TCP. Returns the exit code."""
    with contextlib.ExitStack() as stack:
        commands, _, _ = _bridged_hosts(stack, count) if use_namespaces else _loopback_hosts(count)
        ranks = [word for command in commands for word in (":", "-n", "1", *command, *program)]
        return subprocess.run([mpiexec, *ranks[1:]], env=os.environ | {"MPIR_CVAR_NOLOCAL": "1"}).returncode


def _end(agent, how):
    """A PID namespace takes its processes with it. Without one, the agent has to end its own ranks."""
    if agent.poll() is None:
        os.killpg(agent.pid, how)
        agent.wait()
