"""Where some callers look for the events."""

from deep_ep_py.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
