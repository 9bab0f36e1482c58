"""Runs checked calls on three ranks, in episodes that each end in one fault at a random point.

An episode passes if every result is right, each healthy rank either masks exactly the victim or raises an error that
names it in time, the buffer works again after a reset where all ranks are alive and connected, and nothing is left.

python benchmarks/soak.py                        a million calls and 500 faults
python benchmarks/soak.py --first 17 --faults 1    episode 17 again
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time

import hosts
import soak_rank
from soak_rank import NUM_RANKS, Episode

FAULTS = ("kill", "stop", "cut", "slow", "Ctrl-C", "other shape", "other call")
KINDS = list(itertools.product(("auto", "torch", "nixl"), (False, True)))
MOST_GROWTH_BYTES = 4 << 20
_START_SECS, _SLACK_SECS = 120, 10
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "deep_ep_py"])


def plan(seed, num_calls, timeout_secs, can_cut):
    """Any 42 seeds in a row have each fault on each link, with and without masks."""
    fault, (link, can_shrink) = FAULTS[seed % len(FAULTS)], KINDS[seed % len(KINDS)]
    if fault == "cut":
        fault, link = "cut" if can_cut else "stop", "torch" if link == "auto" else link
    victim = random.Random(seed).randrange(NUM_RANKS)
    return Episode(seed, fault, victim, link, can_shrink, max(2, num_calls // 2), timeout_secs)


def _hear(pipes, ranks, secs):
    deadline = time.monotonic() + secs
    for rank in ranks:
        assert pipes[rank].poll(max(0, deadline - time.monotonic())), f"rank {rank} hangs"
    return {rank: pipes[rank].recv() for rank in ranks}


def _judge(episode, rank, report):
    name, culprit, _ = report["error"] or (None, None, None)
    assert report["growth_bytes"] < MOST_GROWTH_BYTES
    if episode.fault == "slow":
        assert report["present"] == [True] * NUM_RANKS
    elif episode.fault.startswith("other"):
        assert name == "MismatchError" and episode.victim in (rank, culprit)
    elif rank == episode.victim:  # one that is cut off cannot tell that it is not the others who are
        assert name or (episode.fault == "cut" and sum(report["present"]) == 1)
    elif episode.can_shrink:
        assert report.get("present") == [each != episode.victim for each in range(NUM_RANKS)]
    else:
        assert culprit == episode.victim


def run_episode(episode):
    """Returns the calls that were checked on each healthy rank."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        namespaces = hosts.bridged_namespaces(stack, NUM_RANKS) if episode.fault == "cut" else [None] * NUM_RANKS
        pipes, processes = [], []
        for rank, namespace in enumerate(namespaces):
            ours, theirs = _context.Pipe()
            processes.append(_context.Process(target=soak_rank.main, args=(rank, episode, folder, namespace, theirs)))
            processes[-1].start()
            stack.callback(processes[-1].join)
            stack.callback(processes[-1].kill)
            pipes.append(stack.enter_context(ours))
            theirs.close()
        healthy = [rank for rank in range(NUM_RANKS) if rank != episode.victim]
        alive = healthy if episode.fault == "kill" else list(range(NUM_RANKS))
        victim, limit_secs = processes[episode.victim].pid, 2 * episode.timeout_secs + _SLACK_SECS

        _hear(pipes, range(NUM_RANKS), _START_SECS)
        time.sleep(random.Random(episode.seed).uniform(0, 0.02))
        if episode.fault == "cut":
            hosts.cut_off(namespaces[episode.victim])
        elif number := {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "Ctrl-C": signal.SIGINT}.get(episode.fault):
            os.kill(victim, number)
        reports = _hear(pipes, healthy, limit_secs)
        if episode.fault == "stop":
            os.kill(victim, signal.SIGCONT)
        reports |= _hear(pipes, set(alive) - set(healthy), limit_secs)
        for rank, report in reports.items():
            try:
                _judge(episode, rank, report)
            except AssertionError as error:
                raise AssertionError(f"rank {rank} ended wrongly in {episode}: {reports}") from error

        for rank in alive:
            pipes[rank].send(episode.fault not in ("kill", "cut"))
        endings = _hear(pipes, alive, limit_secs)
        for rank, (_, leftovers) in endings.items():
            assert all(count <= 0 for count in leftovers.values()), f"rank {rank} keeps {leftovers} in {episode}"
        return endings[healthy[0]][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--calls", type=int, default=2000, help="on each rank, before each fault")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first episode")
    parser.add_argument("--timeout", type=float, default=1.5)
    args = parser.parse_args()
    can_cut, faults, num_calls, start = hosts.can_make_namespaces(), collections.Counter(), 0, time.monotonic()
    for seed in range(args.first, args.first + args.faults):
        episode = plan(seed, args.calls, args.timeout, can_cut)
        try:
            num_calls += run_episode(episode)
        except (AssertionError, EOFError) as error:
            raise SystemExit(f"FAILED: {episode}: {error!r}") from error
        faults[episode.fault] += 1
    print(f"Passed: {num_calls:,} calls on each rank in {time.monotonic() - start:.0f} s, with {dict(faults)}.")


if __name__ == "__main__":
    main()
