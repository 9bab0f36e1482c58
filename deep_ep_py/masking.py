"""The part of `Buffer` that goes on without lost ranks. It needs `enable_shrink=True`."""

import torch
from torch import Tensor

from deep_ep_py.endpoint import Endpoint
from deep_ep_py.exchange.checks import check_int, check_tensor


class Masking(Endpoint):
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """With `mask`, this rank stops waiting for `rank_to_mask` and drops its rows, in calls of either mode.

        That rank learns that it is out. Only `low_latency_clean_mask_buffer` takes it back.
        """
        self._check_can_shrink("low_latency_update_mask_buffer")
        rank = check_int("rank_to_mask", rank_to_mask, 0, self._session.num_ranks - 1)
        self._session.run("low_latency_update_mask_buffer", self._update_mask, (rank, mask))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills `mask_status` (int32 [R], on the buffer's device) with 1 for each masked rank, and 0 for the others."""
        self._check_can_shrink("low_latency_query_mask_buffer")
        session = self._session
        check_tensor("mask_status", mask_status, self.device, (torch.int32,), (session.num_ranks,), is_written=True)
        session.run("low_latency_query_mask_buffer", lambda status: status.copy_(session.mask), (mask_status,))

    def low_latency_clean_mask_buffer(self) -> None:
        """Resets the buffer with all the ranks that make this call before the deadline, and masks the others.

        Pending hooks are dropped, and earlier handles are refused from then on. The host waits.
        """
        self._check_can_shrink("low_latency_clean_mask_buffer")
        self._session.reset_mask("low_latency_clean_mask_buffer")

    def _update_mask(self, rank: int, mask: bool) -> None:
        if mask and rank == self.rank:
            raise ValueError(f"rank_to_mask is {rank}, which is this rank. To leave, call destroy().")
        if mask:
            self._session.watch.evict([rank])
        elif self._session.mask[rank]:
            raise ValueError(
                f"Rank {rank} is masked and has missed calls, so mask=False cannot take it back. "
                "Call low_latency_clean_mask_buffer() on every rank."
            )

    def _check_can_shrink(self, call: str) -> None:
        if not self._session.layout.can_shrink:
            raise ValueError(f"{call} needs a buffer that was built with enable_shrink=True.")
