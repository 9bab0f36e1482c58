"""Holding back Ctrl-C, for work that cannot be left half done."""

import _signal  # `signal` wraps each value in an enum, which takes microseconds
import threading
from typing import Any


class Uninterrupted:
    """A context that handles SIGINT as it ends. It must not last long."""

    __slots__ = ("_handler", "_held")

    def __enter__(self) -> None:
        self._handler: Any = None
        self._held: tuple | None = None
        if callable(_signal.getsignal(_signal.SIGINT)) and threading.current_thread() is threading.main_thread():
            self._handler = _signal.signal(_signal.SIGINT, self._hold)

    def _hold(self, *args: Any) -> None:
        self._held = args

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held is not None:
                self._handler(*self._held)
