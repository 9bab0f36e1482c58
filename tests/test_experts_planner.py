"""The planner, beside the benchmarks' own version of EPLB's greedy method."""

import itertools

import numpy as np
import pytest
import torch

from benchmarks import balance
from benchmarks.balance import EXAMPLE, EXAMPLE_LOADS, EXAMPLE_SLOTS, TOPOLOGIES, Topology
from deep_ep_py.experts import rebalance_experts

pytestmark = pytest.mark.native


def _plan(loads, topology, current=None, **keywords):
    """Plans one layer, and checks what holds for every plan."""
    current = None if current is None else torch.tensor([current])
    plan = rebalance_experts(torch.tensor(np.array([loads])), *topology[1:], current=current, **keywords)
    assert all(tensor.dtype == torch.int64 for tensor in plan)
    (slots,), (expert_slots,), (counts,) = (tensor.tolist() for tensor in plan)
    assert len(slots) == topology.num_replicas and len(counts) == topology.num_experts and min(counts) >= 1
    for expert, (found, count) in enumerate(zip(expert_slots, counts, strict=True)):
        assert found == [*np.flatnonzero(np.equal(slots, expert)), *[-1] * (max(counts) - count)]
    num_experts, num_slots, num_groups, num_nodes, num_ranks = topology.enforced
    groups = [set(node * num_groups // num_experts) for node in np.reshape(slots, (num_nodes, -1))]
    assert list(map(len, groups)) == [num_groups // num_nodes] * num_nodes
    distinct = [len(set(rank)) for rank in np.reshape(slots, (num_ranks, -1))]
    assert set(distinct) == {min(num_slots // num_ranks, num_experts // num_nodes)}
    return slots


def test_eplbs_published_example():
    for loads, slots, heaviest in zip(EXAMPLE_LOADS, EXAMPLE_SLOTS, (156, 179.5), strict=True):
        assert balance.greedy_plan(loads, EXAMPLE) == slots
        assert balance.heaviest(loads, _plan(loads, EXAMPLE), EXAMPLE) <= heaviest
    shapes = [tuple(each.shape) for each in rebalance_experts(torch.tensor(EXAMPLE_LOADS), *EXAMPLE[1:])]
    assert shapes == [(2, 16), (2, 12, 2), (2, 12)]


@pytest.mark.parametrize("name", list(TOPOLOGIES)[1:])
def test_no_heavier_than_greedy_and_few_moves_after_a_drift(name):
    topology, random, moved = TOPOLOGIES[name], np.random.default_rng(7), np.zeros(2)
    for _ in range(5):
        loads = balance.skewed_loads(random, topology.num_experts)
        current, greedy = _plan(loads, topology), balance.greedy_plan(loads, topology)
        ours, theirs = (balance.heaviest(loads, plan, topology) for plan in (current, greedy))
        assert balance.lower_bound(loads, topology) * (1 - 1e-9) <= ours <= theirs * (1 + 1e-9)
        assert _plan(loads, topology, current) == current
        loads = balance.drifted(random, loads, 0.3)
        plans = _plan(loads, topology, current), _plan(loads, topology)
        ours, fresh = (balance.heaviest(loads, plan, topology) for plan in plans)
        assert ours <= 1.02 * fresh
        moved += [balance.num_moved(current, plan, topology) for plan in plans]
        assert np.not_equal(current, plans[0]).sum() == balance.num_moved(current, plans[0], topology)
    assert 0 < 2 * moved[0] <= moved[1]


def test_greedy_wins_only_where_no_plan_without_twins_matches_it():
    pairs = itertools.combinations_with_replacement(itertools.combinations(range(6), 2), 4)
    plans = np.array([plan for plan in map(np.ravel, pairs) if len(set(plan)) == 6])
    counts, random = np.array([np.bincount(plan)[plan] for plan in plans]), np.random.default_rng(3)

    def best_for(groups):
        return (groups.ravel()[plans] / counts).reshape(-1, 4, 2).sum(2).max(1).min()

    for _ in range(100):
        loads = balance.skewed_loads(random, 12)
        splits = (([0, 1], [2, 3]), ([0, 2], [1, 3]), ([0, 3], [1, 2]))
        best = min(max(best_for(loads.reshape(4, 3)[node]) for node in split) for split in splits)
        greedy = balance.heaviest(loads, balance.greedy_plan(loads, EXAMPLE), EXAMPLE)
        if best <= greedy:
            assert balance.heaviest(loads, _plan(loads, EXAMPLE), EXAMPLE) <= greedy * (1 + 1e-9)


def test_any_shape_load_and_current_placement():
    for seed in range(150):
        random = np.random.default_rng(seed)
        num_nodes, num_groups, size, per_node = map(int, random.integers(1, [4, 7, 5, 5]))
        num_experts, num_ranks = num_groups * size, num_nodes * per_node
        per_rank = -(-num_experts // num_ranks) + int(random.choice([0, 0, 1, 2, 9]))
        topology = Topology(num_experts, per_rank * num_ranks, num_groups, num_nodes, num_ranks)
        loads = random.choice([0, 1, 1, 7, 1000, 10 ** (seed % 14)], num_experts) * random.choice([0, 1e-300, 1, 1e290])
        fresh, tolerance = _plan(loads, topology), float(random.choice([0, 0.02, 5]))
        assert fresh == _plan(loads, topology)
        current = random.integers(-1, num_experts, topology.num_replicas).tolist()
        ours = balance.heaviest(loads, _plan(loads, topology, current, tolerance=tolerance), topology)
        assert ours <= balance.heaviest(loads, fresh, topology) * (1 + tolerance + 1e-9)


def test_a_node_whose_loads_are_lost_in_rounding():
    for exponent in range(8, 14):
        _plan([10.0**exponent, 0, 0, 0, 0, 0, 9, 1, 2, 5, 30, 7], Topology(12, 12, 2, 2, 6))


def test_the_largest_layer_and_no_layer():
    loads = torch.rand(1, 1 << 15, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert rebalance_experts(loads, 1 << 16, 8, 4, 1024).replica_counts.min() == 1
    assert rebalance_experts(loads[:0, :4], 4, 1, 1, 2).slots.shape == (0, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": [[1, 2]]}, "weight is a list"),
        ({"weight": torch.ones(4)}, r"weight has shape \[4\]"),
        ({"weight": torch.tensor([[1, -2.0, 1, 1]])}, r"-2\.0 for expert 1 of layer 0"),
        ({"weight": torch.tensor([[1, 1, torch.nan, 1]])}, "nan for expert 2"),
        ({"num_replicas": 2}, "num_replicas.* is 2, but must be from 4"),
        ({"num_replicas": 1 << 40}, "must be from 4 to 65536"),
        ({"num_replicas": 5}, "num_replicas is 5, but must be a multiple of num_gpus, which is 2"),
        ({"num_groups": 3}, "experts is 4, but must be a multiple of num_groups"),
        ({"num_groups": 4, "num_nodes": 4}, "num_gpus is 2, but must be a multiple of num_nodes"),
        ({"num_gpus": 2.0}, r"num_gpus is 2\.0, but must be an integer"),
        ({"current": torch.arange(6)}, r"current has shape \[6\], but must have \[1, 6\]"),
        ({"current": torch.arange(6)[None]}, "current has 4, but a slot holds an expert from 0 to 3"),
        ({"tolerance": -1}, "tolerance is -1"),
    ],
)
def test_bad_arguments(change, message):
    good = {"weight": torch.ones(1, 4), "num_replicas": 6, "num_groups": 1, "num_nodes": 1, "num_gpus": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        rebalance_experts(**good | change)
