"""Plans which expert each slot holds, with the arguments and results of EPLB. The search is in `csrc/`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep_py import _native
from deep_ep_py.exchange.checks import ID_DTYPES, check_int, check_tensor
from deep_ep_py.layout import MAX_EXPERTS, MAX_RANKS

_MAX_GROUP_PLACES = 1 << 20


class Plan(NamedTuple):
    """For each layer. All are int64."""

    slots: Tensor
    """[layers, slots]: the expert in each slot."""
    expert_slots: Tensor
    """[layers, E, the most replicas]: each expert's slots in rising order, padded with -1."""
    replica_counts: Tensor
    """[layers, E]"""


def rebalance_experts(
    weight: Tensor,
    num_replicas: int,
    num_groups: int,
    num_nodes: int,
    num_gpus: int,
    *,
    current: Tensor | None = None,
    tolerance: float = 0.02,
) -> Plan:
    """Spreads the loads `weight` [layers, E] over `num_replicas` slots, of which each of `num_gpus` ranks has as many.

    If `num_nodes` divides `num_groups`, each group of consecutive experts stays on one node. A rank holds an expert
    twice only if it has more slots than its node has experts. The same arguments give the same plan on every rank.

    With `current` ([layers, `num_replicas`], -1 for an empty slot), few experts move, and the heaviest rank is
    heavier than a fresh plan's by the share `tolerance` at most. The results are on `weight`'s device.
    """
    loads = _checked_loads(weight)
    num_layers, num_experts = loads.shape
    topology = _checked_topology(num_experts, num_replicas, num_groups, num_nodes, num_gpus)
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance is {tolerance!r}, but must be a share of 0 or more, such as 0.02.")
    slots = torch.empty((num_layers, topology[1]), dtype=torch.int64, device="cpu")
    if current is not None:
        current = _checked_current(current, slots.shape, num_experts)
    for layer in range(num_layers):  # a native call for each, so that Ctrl-C is answered
        before = 0 if current is None else current[layer].data_ptr()
        _native.plan_layer(topology, loads[layer].data_ptr(), before, tolerance, slots[layer].data_ptr())
    return Plan(*(tensor.to(weight.device) for tensor in (slots, *_by_expert(slots, num_experts))))


def _by_expert(slots: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    counts = slots.new_zeros(len(slots), num_experts).scatter_add_(1, slots, torch.ones_like(slots))
    most = int(counts.max()) if len(slots) else 1
    expert_slots = slots.new_full((*counts.shape, most), -1)
    is_replica = torch.arange(most, device="cpu") < counts[:, :, None]
    return expert_slots.masked_scatter_(is_replica, slots.argsort(dim=1, stable=True)), counts


def _checked_loads(weight: Any) -> Tensor:
    if not isinstance(weight, Tensor) or weight.is_complex():
        raise TypeError(f"weight is a {getattr(weight, 'dtype', type(weight).__name__)}, but must be a real tensor.")
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}, but must have [num_layers, num_experts].")
    loads = weight.detach().to("cpu", torch.float64).contiguous()
    if len(bad := (~(loads.isfinite() & (loads >= 0))).nonzero()):
        layer, expert = bad[0].tolist()
        raise ValueError(
            f"weight has {loads[layer, expert].item()} for expert {expert} of layer {layer}, "
            "but a load must be finite and not negative."
        )
    return loads


def _checked_topology(
    num_experts: int, num_replicas: Any, num_groups: Any, num_nodes: Any, num_gpus: Any
) -> tuple[int, ...]:
    check_int("weight's number of experts", num_experts, 1, MAX_EXPERTS)
    num_replicas = check_int("num_replicas, which counts all slots,", num_replicas, num_experts, MAX_EXPERTS)
    num_groups = check_int("num_groups", num_groups, 1, MAX_EXPERTS)
    num_nodes = check_int("num_nodes", num_nodes, 1, MAX_RANKS)
    num_gpus = check_int("num_gpus", num_gpus, 1, MAX_RANKS)
    if num_groups % num_nodes:
        num_groups = num_nodes = 1
    check_int("num_groups times num_nodes", num_groups * num_nodes, 1, _MAX_GROUP_PLACES)
    _check_multiple("The number of experts", num_experts, "num_groups", num_groups)
    _check_multiple("num_gpus", num_gpus, "num_nodes", num_nodes)
    _check_multiple("num_replicas", num_replicas, "num_gpus", num_gpus)
    return num_experts, num_replicas, num_groups if num_nodes > 1 else 1, num_nodes, num_gpus


def _check_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        raise ValueError(f"{name} is {value}, but must be a multiple of {divisor_name}, which is {divisor}.")


def _checked_current(current: Any, shape: torch.Size, num_experts: int) -> Tensor:
    current = current.cpu() if isinstance(current, Tensor) else current
    check_tensor("current", current, torch.device("cpu"), ID_DTYPES, shape)
    if len(bad := current[(current < -1) | (current >= num_experts)]):
        raise ValueError(f"current has {bad[0].item()}, but a slot holds an expert from 0 to {num_experts - 1}, or -1.")
    return current.long().contiguous()
