"""The part of a buffer that places experts and moves them. `docs/experts.md` is the manual."""

import functools
import itertools
import time
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from deep_ep_py import trace
from deep_ep_py.endpoint import Endpoint
from deep_ep_py.exchange.checks import ID_DTYPES, check_int, check_tensor
from deep_ep_py.experts import agreement, move
from deep_ep_py.experts.placement import (
    EMPTY,
    Placement,
    Slots,
    absent_from,
    check_complete,
    check_placement,
    parse_slots,
)
from deep_ep_py.experts.registry import Registry
from deep_ep_py.experts.routing import PlacedCalls
from deep_ep_py.layout import MAX_EXPERTS, MAX_ROWS


class ExpertAccess(Endpoint):
    """All ranks make these calls together, except `lost_experts`. They wait for the device, so no graph holds them."""

    @functools.cached_property
    def _placements(self) -> Registry:
        return Registry(self._session)

    @functools.cached_property
    def _placed(self) -> PlacedCalls:
        return PlacedCalls(self._session)

    def place_experts(self, slots: Slots, num_experts: int, *, layer: int | None = None) -> Placement:
        """Declares where one layer's experts are now, and returns what dispatch takes as `placement=`.

        `slots` is the expert in each slot, or -1: a row of `rebalance_experts`' first result, or one list for each
        rank, of any length. `layer` names it in errors and logs, and counts this buffer's placements by default.
        """
        session, start_ns = self._session, time.monotonic_ns()

        def check() -> tuple[Placement, dict]:
            count = check_int("num_experts", num_experts, 1, MAX_EXPERTS)
            number = self._placements.count if layer is None else check_int("layer", layer, 0, MAX_ROWS)
            by_rank = parse_slots(slots, count, session.num_ranks)
            check_complete(absent_from(by_rank, count, range(session.num_ranks)))
            terms = {"the layer": number, "num_experts": count, "the placement": by_rank}
            return Placement(by_rank, count, self.rank, self.device, number), terms

        def declare() -> Placement:
            return agreement.agree(session, "place_experts", agreement.call_roll(session), check)

        placement = agreement.run_together(session, "place_experts", declare)
        self._placements.add(placement)
        if self.recorder is not None:
            fields = {"layer": placement.layer, "num_experts": placement.num_experts, "slots": placement.by_rank}
            self.recorder.record("place_experts", start_ns, "ok", **fields)
        return placement

    def exchange_experts(
        self,
        placement: Placement,
        slots: Slots,
        weights: Sequence[Tensor],
        *,
        restored: Mapping[int, Sequence[Tensor]] | None = None,
    ) -> move.Moved:
        """Changes `placement` to `slots`, and moves the layer's `weights` in place to match.

        `weights` are all that belongs to an expert, scales too, each [this rank's slots, ...]. Whatever is raised, this
        rank's weights are wholly old or wholly new, and `placement` says which.

        A masked rank's slots keep what they hold. For an expert that only masked ranks have, the ranks that get it
        pass one slot's worth of each weight in `restored[expert]`.
        """
        start_ns, change = time.monotonic_ns(), move.LayerMove(self._session, placement, slots, weights, restored)
        outcome: str | BaseException = "ok"
        try:
            with trace.span(move.CALL):
                return agreement.run_together(self._session, move.CALL, change.run)
        except BaseException as error:
            outcome = error
            raise
        finally:
            if self.recorder is not None:
                self.recorder.record(
                    move.CALL,
                    start_ns,
                    outcome,
                    layer=getattr(placement, "layer", None),
                    num_experts=getattr(placement, "num_experts", None),
                    old=change.old,
                    new=change.new,
                    tensor_bytes=[weight.num_bytes for weight in change.weights],
                    bytes=change.bytes_sent,
                )
            del outcome  # the traceback refers to this frame, and a cycle would keep the staging

    def gather_expert_load(self, placement: Placement, counts: Tensor) -> Tensor:
        """Each expert's load on all ranks that are not masked, as int64 [E] on the CPU.

        `counts` [this rank's slots] is what `cumulative_local_expert_recv_stats` has summed under `placement`.
        """
        session = self._session
        check_placement(placement, self.rank, session.num_ranks, self.device)
        check_tensor("counts", counts, self.device, ID_DTYPES, (placement.num_local_slots,))
        unused = [0] * (max(map(len, placement.by_rank)) - len(counts))
        everyone = agreement.run_together(
            session, "gather_expert_load", lambda: agreement.gather(session, [*counts.tolist(), *unused])
        )
        loads = [0] * placement.num_experts
        pairs = (zip(placement.by_rank[rank], theirs, strict=False) for rank, theirs in everyone.items())
        for expert, count in itertools.chain(*pairs):
            loads[expert] += count * (expert != EMPTY)
        return torch.tensor(loads, device="cpu")

    def sync_placement(self, placement: Placement) -> None:
        """Makes `placement` say what each rank's slots really hold, after a failure that may have split the ranks."""
        check_placement(placement, self.rank, self._session.num_ranks, self.device, must_be_sure=False)
        agreement.run_together(self._session, "sync_placement", self._placements.sync, placement)

    def lost_experts(self, placement: Placement) -> list[int]:
        """The experts that no rank has, or only masked ones. Their picks are skipped, as a pick of -1 is."""
        session = self._session
        check_placement(placement, self.rank, session.num_ranks, self.device)
        masked = agreement.run_together(session, "lost_experts", agreement.masked_ranks, session)
        return absent_from(placement.by_rank, placement.num_experts, set(range(session.num_ranks)) - masked)
