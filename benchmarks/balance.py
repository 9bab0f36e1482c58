"""EPLB's published greedy method, measures of a plan, and seeded loads. A plan is a list: the expert in each slot."""

import heapq
import itertools
from typing import NamedTuple

import numpy as np


class Topology(NamedTuple):
    num_experts: int
    num_replicas: int
    num_groups: int
    num_nodes: int
    num_gpus: int

    @property
    def enforced(self):
        """Groups stay on nodes only where the nodes divide them."""
        return self._replace(num_groups=1, num_nodes=1) if self.num_groups % self.num_nodes else self


EXAMPLE = Topology(12, 16, 4, 2, 8)
EXAMPLE_LOADS = [
    [90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86],
    [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27],
]
EXAMPLE_SLOTS = [
    [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1],
    [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1],
]

TOPOLOGIES = {
    "EPLB's example": EXAMPLE,
    "Granite, 4 ranks": Topology(32, 36, 1, 1, 4),
    "Granite, 8 ranks": Topology(32, 40, 1, 1, 8),
    "64 experts, no spare slots": Topology(64, 64, 1, 1, 8),
    "Qwen3, 16 ranks": Topology(128, 144, 1, 2, 16),
    "Qwen3, 64 ranks": Topology(128, 192, 1, 8, 64),
    "DeepSeek-V3, 32 ranks": Topology(256, 288, 1, 4, 32),
    "DeepSeek-V3, 32 ranks in groups": Topology(256, 288, 8, 4, 32),
    "DeepSeek-V3, 144 ranks": Topology(256, 288, 8, 18, 144),
    "Kimi K2, 16 ranks": Topology(384, 416, 1, 2, 16),
}


def _pack(weights, num_packs):
    """The items of each pack: the heaviest item first, into the lightest pack that has room."""
    packs, open_packs = [[] for _ in range(num_packs)], [(0, pack) for pack in range(num_packs)]
    for item in sorted(range(len(weights)), key=lambda item: -weights[item]):
        total, pack = heapq.heappop(open_packs)
        packs[pack].append(item)
        if len(packs[pack]) < len(weights) // num_packs:
            heapq.heappush(open_packs, (total + weights[item], pack))
    return packs


def _replicate(loads, experts, num_slots):
    """The replicas, and the load on each. A spare slot goes to the expert with the most load per replica."""
    replicas, queue = list(experts), [(-loads[expert], at, 1) for at, expert in enumerate(experts)]
    heapq.heapify(queue)
    while len(replicas) < num_slots:
        _, at, count = heapq.heappop(queue)
        replicas.append(experts[at])
        heapq.heappush(queue, (-loads[experts[at]] / (count + 1), at, count + 1))
    shares = {experts[at]: -negated for negated, at, _ in queue}
    return replicas, [shares[expert] for expert in replicas]


def greedy_plan(loads, topology):
    _, num_slots, num_groups, num_nodes, num_ranks = topology.enforced
    size, slots = len(loads) // num_groups, []
    for groups in _pack([sum(loads[group * size :][:size]) for group in range(num_groups)], num_nodes):
        experts = [group * size + index for group in groups for index in range(size)]
        replicas, shares = _replicate(loads, experts, num_slots // num_nodes)
        slots += [replicas[item] for pack in _pack(shares, num_ranks // num_nodes) for item in pack]
    return slots


def heaviest(loads, slots, topology):
    shares = np.asarray(loads)[slots] / np.bincount(slots)[slots]
    return shares.reshape(topology.num_gpus, -1).sum(1).max()


def lower_bound(loads, topology):
    """No plan's heaviest rank is below its node's mean, or below its largest replica."""
    _, num_slots, num_groups, num_nodes, num_ranks = topology.enforced
    groups = np.reshape(loads, (num_groups, -1))

    def bound_of(chosen):
        mine = groups[list(chosen)].ravel().tolist()
        _, shares = _replicate(mine, range(len(mine)), num_slots // num_nodes)
        return max(sum(mine) * num_nodes / num_ranks, *shares)

    bounds = {chosen: bound_of(chosen) for chosen in itertools.combinations(range(num_groups), num_groups // num_nodes)}

    def best_split(left):
        splits = (chosen for chosen in bounds if chosen[0] == min(left) and left.issuperset(chosen))
        return min(max(bounds[chosen], best_split(left - set(chosen))) for chosen in splits) if left else 0

    return best_split(set(range(num_groups)))


def num_moved(old, new, topology):
    """The experts that ranks must receive."""
    ranks = zip(*(np.reshape(slots, (topology.num_gpus, -1)).tolist() for slots in (old, new)), strict=True)
    return sum(len(set(after) - set(before)) for before, after in ranks)


def has_twins(slots, topology):
    """Whether any rank holds an expert twice."""
    return any(len(set(row)) < len(row) for row in np.reshape(slots, (topology.num_gpus, -1)).tolist())


def skewed_loads(random, num_experts):
    """Token counts from a Zipf, a log-normal or a gamma law, of a random steepness."""
    kind = random.integers(3)
    if kind == 0:
        shares = random.permutation(np.arange(1, num_experts + 1) ** -random.uniform(0.4, 1.2))
    elif kind == 1:
        shares = random.lognormal(0, random.uniform(0.3, 1.3), num_experts)
    else:
        shares = random.gamma(random.uniform(0.5, 4), size=num_experts)
    return random.multinomial(2000 * num_experts, shares / shares.sum()).astype(float)


def drifted(random, loads, spread):
    """Each load times a log-normal factor."""
    return np.round(loads * random.lognormal(0, spread, len(loads)))
