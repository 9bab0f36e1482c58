"""Which expert each slot of each rank holds, for one layer."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.layout import MAX_EXPERTS, experts_of

EMPTY = -1
Slots = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[Tensor]
"""The expert in each slot, or -1 for none: either one list for each rank, or those lists joined."""
ByRank = tuple[tuple[int, ...], ...]


class Placement:
    """Where one layer's experts are. `place_experts` makes it, and `exchange_experts` changes it in place.

    A dispatch treats each slot as an expert of its own. Its tables never move, so a CUDA graph follows a change.
    """

    def __init__(self, by_rank: ByRank, num_experts: int, rank: int, device: torch.device, layer: int) -> None:
        self.num_experts, self.layer, self.rank, self.device = num_experts, layer, rank, device
        self.num_ranks, self.num_local_slots = len(by_rank), len(by_rank[rank])
        sizes = [len(slots) for slots in by_rank]
        # The fewest experts of which every rank's usual share has room for its slots. Even ranks leave none unused.
        most = max(sizes)
        self.num_ids = most * self.num_ranks - sizes[::-1].index(most)
        check_int("The most slots on a rank, times the ranks,", self.num_ids, 1, MAX_EXPERTS)
        shares = [experts_of(each, self.num_ranks, self.num_ids) for each in range(self.num_ranks)]
        self.has_unused_ids = len(shares[rank]) > self.num_local_slots
        """Whether a dispatch makes room for more experts on this rank than it has slots."""
        self._replicas = np.array([(id_, each) for each, size in enumerate(sizes) for id_ in shares[each][:size]])
        self.slot_ids = torch.tensor(self._replicas[:, 0], device=device)
        """The id that stands for each slot in a dispatch."""
        self.by_rank = by_rank
        """Each rank's experts, slot by slot."""
        self._tables = self._tables_for(by_rank).to(device)
        self.addresses = self._tables.data_ptr(), self._tables[num_experts + 1 :].data_ptr()
        self.doubt: str | None = None
        """Why other ranks may have another placement by now. Calls refuse it then."""

    @property
    def slots(self) -> Tensor:
        """int64 [slots], on the CPU: a row for `rebalance_experts`' `current`."""
        return torch.tensor(list(itertools.chain(*self.by_rank)), device="cpu")

    @property
    def local_experts(self) -> tuple[int, ...]:
        """The expert in each of this rank's slots."""
        return self.by_rank[self.rank]

    def _tables_for(self, by_rank: ByRank) -> Tensor:
        """`PlaceArgs.starts`, then `PlaceArgs.replicas`."""
        experts = np.fromiter(itertools.chain(*by_rank), np.int64)
        order = experts.argsort(kind="stable")
        starts = np.searchsorted(experts[order], np.arange(self.num_experts + 1))
        return torch.from_numpy(np.concatenate([starts, self._replicas[order].ravel()]).astype(np.int32))

    def assign(self, by_rank: ByRank) -> None:
        with torch.inference_mode():  # the tables may have been made in it
            self._tables.copy_(self._tables_for(by_rank))
        self.by_rank, self.doubt = by_rank, None

    def __repr__(self) -> str:
        return f"Placement(layer={self.layer}, num_experts={self.num_experts}, by_rank={self.by_rank})"


def check_placement(placement: Any, rank: int, num_ranks: int, device: torch.device, must_be_sure: bool = True) -> None:
    if type(placement) is not Placement:
        raise TypeError(f"placement is a {type(placement).__name__}, but must be what place_experts returned.")
    if (placement.rank, placement.num_ranks, placement.device) != (rank, num_ranks, device):
        raise ValueError(
            f"placement is for rank {placement.rank} of {placement.num_ranks} on {placement.device}, "
            f"but the buffer is rank {rank} of {num_ranks} on {device}."
        )
    if placement.doubt and must_be_sure:
        raise ValueError(
            f"The ranks may disagree on the placement of layer {placement.layer}, as {placement.doubt}. "
            "Call sync_placement on every rank."
        )


def parse_slots(slots: Any, num_experts: int, num_ranks: int, sizes: Sequence[int] | None = None) -> ByRank:
    """`sizes` are the ranks' numbers of slots. Without them, joined lists are divided as experts are."""
    slots = _as_list(slots)
    if slots and not _is_list(slots[0]):
        lengths = sizes or [len(experts_of(rank, num_ranks, len(slots))) for rank in range(num_ranks)]
        if len(slots) != sum(lengths):
            raise ValueError(f"slots has {len(slots)} entries, but the placement has {sum(lengths)} slots.")
        rows = [slots[end - size : end] for size, end in zip(lengths, itertools.accumulate(lengths), strict=True)]
    else:
        rows = list(map(_as_list, slots))
    if len(rows) != num_ranks:
        raise ValueError(f"slots has {len(rows)} lists, but must have one for each of the {num_ranks} ranks.")
    check_int("The number of slots", sum(map(len, rows)), 1, MAX_EXPERTS)
    for rank, size in enumerate(sizes or ()):
        if len(rows[rank]) != size:
            raise ValueError(f"slots gives rank {rank} {len(rows[rank])} slots, but it has {size}. Fill up with -1.")
    return tuple(tuple(check_int("An expert in slots", each, EMPTY, num_experts - 1) for each in row) for row in rows)


def absent_from(by_rank: ByRank, num_experts: int, ranks: Collection[int]) -> list[int]:
    """The experts that none of `ranks` holds."""
    return sorted(set(range(num_experts)).difference(*(by_rank[rank] for rank in ranks)))


def check_complete(omitted: Sequence[int], where: str = "") -> None:
    if omitted:
        more = f" and {len(omitted) - 1} more" * (len(omitted) > 1)
        raise ValueError(f"slots omits expert {omitted[0]}{more}. Every expert needs a slot{where}.")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _as_list(value: Any) -> list:
    if not _is_list(value):
        raise TypeError(f"slots has a {type(value).__name__} where a list or a tensor of experts must be.")
    check_int("The length of slots", len(value), 0, MAX_EXPERTS)
    return value.tolist() if hasattr(value, "tolist") else list(value)
