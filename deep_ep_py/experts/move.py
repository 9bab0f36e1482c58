"""Changes one layer's placement: the ranks agree, stage what they need, vote, and only then write.

Until the vote, weights are only read. After it, a rank needs no other. So a death leaves no layer half changed.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep_py.errors import RankLostError
from deep_ep_py.exchange.session import Session
from deep_ep_py.experts import agreement, schedule
from deep_ep_py.experts.ballot import Ballot
from deep_ep_py.experts.placement import (
    EMPTY,
    ByRank,
    Placement,
    absent_from,
    check_complete,
    check_placement,
    parse_slots,
)
from deep_ep_py.experts.weights import Weight, as_integers

CALL = "exchange_experts"
Staged = dict[tuple[Weight, int], Tensor]  # by expert
Writes = dict[Weight, dict[int, Tensor]]  # by slot


class Moved(NamedTuple):
    """What an exchange sent between all ranks."""

    num_experts: int
    """Counted once for each rank that received one."""
    num_bytes: int


class LayerMove:
    def __init__(self, session: Session, placement: Placement, slots: Any, weights: Any, restored: Any) -> None:
        self._session, self._placement, self._given = session, placement, (slots, weights, restored)
        self.old: ByRank = ()
        self.new: ByRank = ()
        self.weights: list[Weight] = []
        self.bytes_sent = 0

    def run(self) -> Moved:
        session = self._session
        roll = agreement.call_roll(session)
        staged = agreement.agree(session, CALL, roll, lambda: self._check(roll, *self._given))
        if self.new == self.old:
            return Moved(0, 0)
        sends = schedule.plan_sends(self.old, self.new, {rank: session.link.host_of[rank] for rank in roll})
        self._receive(sends, staged)
        writes = self._plan_writes(staged)
        is_ready = writes is not None and agreement.masked_ranks(session).isdisjoint(roll)
        ballot = Ballot(session)
        try:
            self._placement.doubt = "this rank failed while they voted on a change"
            is_carried = ballot.cast(is_ready)
        except RankLostError:
            if (is_carried_anyway := ballot.count_survivors()) is not None:
                self._finish(writes if is_carried_anyway else None)
            raise
        self._finish(writes if is_carried else None)
        if not is_carried:
            raise agreement.Refused(agreement.lost_midway(session, CALL, roll))
        num_moved = sum(len(send.targets) for send in sends)
        return Moved(num_moved, num_moved * sum(weight.num_bytes for weight in self.weights))

    def _check(self, roll: Collection[int], slots: Any, weights: Any, restored: Any) -> tuple[Staged, dict]:
        session, placement = self._session, self._placement
        check_placement(placement, session.rank, session.num_ranks, session.torch_device)
        self.old, num_experts = placement.by_rank, placement.num_experts
        wanted = parse_slots(slots, num_experts, session.num_ranks, list(map(len, self.old)))
        self.new = tuple((wanted if rank in roll else self.old)[rank] for rank in range(session.num_ranks))
        lost = set(absent_from(self.old, num_experts, roll))
        omitted = [expert for expert in absent_from(self.new, num_experts, roll) if expert not in lost]
        check_complete(omitted, " on a rank that is not masked" * (len(roll) < session.num_ranks))
        if not isinstance(weights, list | tuple) or not weights:
            given = "empty" if isinstance(weights, list | tuple) else f"a {type(weights).__name__}"
            raise TypeError(f"weights is {given}, but must be a list of the layer's tensors, each [slots, ...].")
        self.weights = [
            Weight(f"weights[{index}]", tensor, placement.num_local_slots, session)
            for index, tensor in enumerate(weights)
        ]
        staged: Staged = {}
        for expert in sorted(lost.intersection(self.new[session.rank])):
            staged |= self._restored(restored, expert)
        return staged, {
            "the layer": (placement.layer, num_experts),
            "the current placement": self.old,
            "the new placement": self.new,
            "the weights' dtypes and shapes": [(weight.dtype, weight.shape) for weight in self.weights],
        }

    def _restored(self, restored: Any, expert: int) -> Staged:
        if not isinstance(restored, Mapping) or expert not in restored:
            raise ValueError(
                f"slots puts expert {expert} on this rank, but no rank can send it. "
                f"Pass its tensors as restored={{{expert}: [...]}}, or leave it out."
            )
        tensors, name = restored[expert], f"restored[{expert}]"
        if not isinstance(tensors, Sequence) or len(tensors) != len(self.weights):
            raise ValueError(f"{name} must be a list of {len(self.weights)} tensors, one for each of weights.")
        staged = {}
        for index, (tensor, weight) in enumerate(zip(tensors, self.weights, strict=True)):
            values = as_integers(f"{name}[{index}]", tensor)
            if (tensor.dtype, tensor.shape) != (weight.dtype, weight.shape):
                raise ValueError(
                    f"{name}[{index}] is {tensor.dtype} {list(tensor.shape)}, "
                    f"but a slot of weights[{index}] is {weight.dtype} {list(weight.shape)}."
                )
            staged[weight, expert] = values.to(weight.stored.device, memory_format=torch.contiguous_format, copy=True)
        return staged

    def _receive(self, sends: list[schedule.Send], staged: Staged) -> None:
        waves = {False: schedule.one_at_a_time(sends), True: schedule.all_at_once(sends)}
        num_sent = sum(len(send.targets) for send in sends if send.source == self._session.rank)
        for weight in self._nonempty():
            for expert, values in weight.exchange(waves[weight.is_small]):
                staged[weight, expert] = values
            self.bytes_sent += num_sent * weight.num_bytes

    def _plan_writes(self, staged: Staged) -> Writes | None:
        """Stages this rank's own experts where it must. None if an expert has not arrived."""
        old, new = self.old[self._session.rank], self.new[self._session.rank]
        changed = {slot: expert for slot, expert in enumerate(new) if expert not in (EMPTY, old[slot])}
        # An expert's slot that stays as it is wins over one that is overwritten.
        held = {old[slot]: slot for slot in sorted(range(len(old)), key=lambda slot: slot not in changed)}
        for weight, expert in itertools.product(self._nonempty(), changed.values()):
            if (weight, expert) not in staged:
                if (slot := held.get(expert)) is None:
                    return None
                staged[weight, expert] = weight.stage(slot) if slot in changed else weight.stored[slot]
        return {
            weight: {slot: staged[weight, expert] for slot, expert in changed.items()} for weight in self._nonempty()
        }

    def _nonempty(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.num_bytes]

    def _finish(self, writes: Writes | None) -> None:
        """Commits the change, or with None keeps the layer as it is."""
        try:
            for weight, sources in (writes or {}).items():
                weight.write(sources)
            self._placement.assign(self.old if writes is None else self.new)
        except (KeyboardInterrupt, SystemExit):
            self._finish(writes)  # a signal must not leave the layer half written, and writing twice does no harm
            raise
