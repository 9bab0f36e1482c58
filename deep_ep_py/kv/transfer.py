"""What a caller holds of a transfer."""

import math

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.kv.ledger import FINISHED, PENDING, Side, TransferError, stream_event
from deep_ep_py.kv.messages import Ending
from deep_ep_py.kv.pool import check_secs
from deep_ep_py.kv.receiving import Receiving
from deep_ep_py.kv.sending import Sending
from deep_ep_py.trace import span


class Transfer:
    """One side of one request's hand-off. It goes on in the background. After its end nobody touches its blocks."""

    __slots__ = ("_side", "ticket")

    def __init__(self, side: Side, ticket: str) -> None:
        self._side, self.ticket = side, ticket

    @property
    def state(self) -> str:
        """It is "pending", then exactly one of "done", "failed" and "cancelled"."""
        return self._side.state

    @property
    def error(self) -> TransferError | None:
        return self._side.error

    @property
    def num_tokens(self) -> int:
        return self._side.num_tokens

    @property
    def num_blocks(self) -> int:
        """The blocks that have moved, once it is done."""
        return self._side.num_blocks if self._side.state is FINISHED else 0

    @property
    def num_bytes(self) -> int:
        """A receiver counts them as they come, and a sender learns them at the end."""
        return self._side.num_bytes

    def poll(self) -> bool:
        """Whether it is done, without waiting. If it failed or was cancelled, this raises its TransferError."""
        if self._side.state is PENDING:
            self._side.ledger.progress.poll()
        return self._is_done()

    def wait(self, timeout: float | None = None) -> bool:
        """Like `poll`, after waiting for the end. If `timeout` runs out first, the transfer goes on."""
        side, secs = self._side, math.inf if timeout is None else check_secs("timeout", timeout)
        if side.state is PENDING:
            with span("kv_wait"):
                side.ledger.progress.wait(side.has_ended, secs)
        return self._is_done()

    def cancel(self) -> bool:
        """Ends it at once, and tells the other side. Returns False if it had ended already."""
        with self._side.ledger.progress.lock:
            was_pending = self._side.state is PENDING
            self._side.fail(Ending.CANCELLED, "cancel() was called")
        return was_pending

    def renew(self, timeout: float | None = None) -> bool:
        """Restarts this side's deadline, as any progress does, perhaps with a new length. False if it has ended."""
        side = self._side
        with side.ledger.progress.lock:
            side.set_timeout(side.timeout_secs if timeout is None else check_secs("timeout", timeout))
            return side.state is PENDING

    def __repr__(self) -> str:
        return f"<{self._side.op} of {self.num_tokens} tokens: {self.state}>"

    def _is_done(self) -> bool:
        state, error = self._side.state, self._side.error
        if state is PENDING or error is None:
            return state is FINISHED
        raise TransferError(str(error), error.reason, error.bad_blocks)  # a fresh one, whose traceback does not grow


class Outgoing(Transfer):
    """What `offer` and `push` return."""

    __slots__ = ()
    _side: Sending

    def layer_done(self, layer: int) -> None:
        """With `layerwise`, says that the model's layers up to this one are in the cache; on a GPU, in stream order.

        It does nothing once the transfer has ended, so prefill need not check.
        """
        side, cache = self._side, self._side.ledger.cache
        num_layers, event = check_int("layer", layer, 0, cache.num_layers - 1) + 1, stream_event(cache)
        with side.ledger.progress.lock:
            if side.state is PENDING:
                side.advance_deadline()
                side.promise(num_layers, event)


class Incoming(Transfer):
    """What `reserve` and `pull` return."""

    __slots__ = ()
    _side: Receiving

    @property
    def skipped_blocks(self) -> list[list[int]]:
        """For each group, the blocks that were left as they were, because the sender had the null block there."""
        skipped = self._side.skipped
        return [sorted(skipped.get(group, ())) for group in range(len(self._side.ids))]
