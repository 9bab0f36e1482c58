"""Failures between ranks. A bad argument raises ValueError or TypeError instead, and changes nothing."""


class ExchangeError(RuntimeError):
    """A call between ranks failed. `rank` is the one at fault, where that is known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class RankLostError(ExchangeError):
    """A rank died, was interrupted, or destroyed its buffer, while this one needed it."""


class ExchangeTimeoutError(ExchangeError):
    """A rank did not take its part in a call before the deadline."""


class MismatchError(ExchangeError):
    """Two ranks made different calls, or passed different values where they must agree."""


class EvictedError(ExchangeError):
    """Another rank has masked this one. `low_latency_clean_mask_buffer`, on every rank, takes it back."""
