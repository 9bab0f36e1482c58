"""Events that order a call's work against a caller's CUDA streams. On the CPU, work is done when its call returns."""

import torch


class EventHandle:
    """The work that is queued on the current stream now."""

    def __init__(self) -> None:
        self._event: torch.cuda.Event | None = None
        if torch.cuda.is_initialized():
            self._event = torch.cuda.Event()
            self._event.record()

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """What a call returns to be waited on. `event` is None if the call was synchronous.

    As a context manager it waits on leaving, so the block overlaps the communication:

        with event:
            other_work()
    """

    def __init__(self, event: EventHandle | None = None) -> None:
        self.event = event

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()


Event = EventHandle | EventOverlap
