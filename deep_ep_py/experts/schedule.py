"""Who sends which expert to whom, and when. Every rank works out the same schedule."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from deep_ep_py.experts.placement import EMPTY, ByRank

MOST_TARGETS = 4


class Send(NamedTuple):
    source: int
    slot: int
    expert: int
    targets: list[int]


def plan_sends(old: ByRank, new: ByRank, hosts: Mapping[int, int]) -> list[Send]:
    """A rank receives an expert once, and only if it has no copy. `hosts` has the ranks that take part.

    Of the holders, those on its host come first, then the one with least to send. Sends are sorted by source and slot.
    """
    holders: dict[int, dict[int, int]] = collections.defaultdict(dict)
    for rank in hosts:
        for slot, expert in enumerate(old[rank]):
            holders[expert].setdefault(rank, slot)
    wanted = [(expert, rank) for rank in hosts for expert in sorted(set(new[rank]) - {EMPTY, *old[rank]})]
    targets: dict[tuple[int, int, int], list[int]] = collections.defaultdict(list)
    num_sent = dict.fromkeys(hosts, 0)
    for expert, rank in sorted(wanted, key=lambda pair: len(holders[pair[0]])):  # those without a choice first
        if holders[expert]:
            *_, source = min((hosts[each] != hosts[rank], num_sent[each], each) for each in holders[expert])
            num_sent[source] += 1
            targets[source, holders[expert][source], expert].append(rank)
    return [
        Send(*key, ranks[start : start + MOST_TARGETS])
        for key, ranks in sorted(targets.items())
        for start in range(0, len(ranks), MOST_TARGETS)
    ]


def one_at_a_time(sends: list[Send]) -> list[list[Send]]:
    """Waves in which a rank sends one expert and receives one, at most. So all links work at once."""
    return _waves(sends, lambda send: [("sends", send.source), *send.targets])


def all_at_once(sends: list[Send]) -> list[list[Send]]:
    """The fewest waves in which each slot is sent once, at most."""
    return _waves(sends, lambda send: [(send.source, send.slot)])


def _waves(sends: list[Send], needs: Callable[[Send], Iterable[Hashable]]) -> list[list[Send]]:
    """Puts each send in the first wave where nothing that it `needs` is in use."""
    waves: dict[int, list[Send]] = collections.defaultdict(list)
    in_use: dict[Hashable, int] = collections.defaultdict(int)  # a bit for each wave
    for send in sends:
        busy = 0
        for need in needs(send):
            busy |= in_use[need]
        wave = ~busy & (busy + 1)
        for need in needs(send):
            in_use[need] |= wave
        waves[wave].append(send)
    return list(waves.values())
