"""Changes one layer's placement: the ranks agree, stage what they need, vote, and only then write.

Until the vote, weights are only read. After it, a rank needs no other. So a death leaves no layer half changed.
"""

from collections.abc import Mapping, Sequence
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
Staged = dict[int, dict[int, Tensor]]  # by expert, then by the index of the weight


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
        sends = schedule.plan_sends(self.old, self.new, roll)
        self._receive(sends, staged)
        writes = self._plan_writes(staged)
        is_ready = writes is not None and not agreement.masked_ranks(session) & roll.keys()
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

    def _check(self, roll: dict[int, int], slots: Any, weights: Any, restored: Any) -> tuple[Staged, dict]:
        session, placement = self._session, self._placement
        check_placement(placement, session.rank, session.num_ranks, session.torch_device)
        self.old, num_experts = placement.by_rank, placement.num_experts
        wanted = parse_slots(slots, num_experts, session.num_ranks, list(map(len, self.old)))
        self.new = tuple((wanted if rank in roll else self.old)[rank] for rank in range(session.num_ranks))
        lost = set(absent_from(self.old, num_experts, roll))
        omitted = [expert for expert in absent_from(self.new, num_experts, roll) if expert not in lost]
        check_complete(omitted, " on a rank that is not masked" * (len(roll) < session.num_ranks))
        if not isinstance(weights, list | tuple) or not weights:
            raise TypeError(
                f"weights is {weights!r:.60}, but must be a list of the layer's tensors, each [slots, ...]."
            )
        self.weights = [
            Weight(f"weights[{index}]", tensor, placement.num_local_slots, session)
            for index, tensor in enumerate(weights)
        ]
        staged = {expert: self._restored(restored, expert) for expert in lost.intersection(self.new[session.rank])}
        return staged, {
            "the layer": (placement.layer, num_experts),
            "the current placement": self.old,
            "the new placement": self.new,
            "the weights' dtypes and shapes": [(weight.dtype, weight.shape) for weight in self.weights],
        }

    def _restored(self, restored: Any, expert: int) -> dict[int, Tensor]:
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
            staged[index] = values.to(weight.stored.device, copy=True)
        return staged

    def _receive(self, sends: list[schedule.Send], staged: Staged) -> None:
        waves = {False: schedule.one_at_a_time(sends), True: schedule.all_at_once(sends)}
        num_sent = sum(len(send.targets) for send in sends if send.source == self._session.rank)
        for index, weight in enumerate(self.weights):
            for wave in waves[weight.is_small] if weight.num_bytes else ():
                for expert, values in weight.exchange(wave):
                    staged.setdefault(expert, {})[index] = values
            self.bytes_sent += num_sent * weight.num_bytes

    def _plan_writes(self, staged: Staged) -> list[tuple[Tensor, Tensor]] | None:
        """Pairs of a target and a source, where no source is a target. None if an expert has not arrived."""
        old, new = self.old[self._session.rank], self.new[self._session.rank]
        changed = {slot: expert for slot, expert in enumerate(new) if expert not in (EMPTY, old[slot])}
        # An expert's slot that stays as it is wins over one that is overwritten.
        held = {old[slot]: slot for slot in (*changed, *(slot for slot in range(len(old)) if slot not in changed))}
        writes = []
        for index, weight in enumerate(self.weights):
            for slot, expert in changed.items() if weight.num_bytes else ():
                sources = staged.setdefault(expert, {})
                if index not in sources:
                    if expert not in held:
                        return None
                    at = held[expert]
                    sources[index] = weight.stage(at) if at in changed else weight.stored[at]
                writes.append((weight.stored[slot], sources[index]))
        return writes

    def _finish(self, writes: list[tuple[Tensor, Tensor]] | None) -> None:
        """Commits the change, or with None keeps the layer as it is."""
        try:
            with torch.inference_mode():  # the weights may have been made in it
                for target, source in writes or ():
                    target.copy_(source)
            self._placement.assign(self.old if writes is None else self.new)
        except (KeyboardInterrupt, SystemExit):
            self._finish(writes)  # a signal must not leave the layer half written, and writing twice does no harm
            raise
