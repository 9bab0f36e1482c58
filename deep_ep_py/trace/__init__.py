"""The operation log. `docs/tracing.md` has the manual and the format."""

from deep_ep_py.trace.profiler import span
from deep_ep_py.trace.recorder import Recorder, open_recorder

__all__ = ["Recorder", "open_recorder", "span"]
