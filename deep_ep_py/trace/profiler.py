"""Names for calls in `torch.profiler`."""

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler

_NOTHING = nullcontext()


def span(name: str) -> AbstractContextManager:
    """`with span("kv_push"):` shows as `deep_ep_py.kv_push` in `torch.profiler`. With that off, it does nothing."""
    return profiler.record_function(f"deep_ep_py.{name}") if profiler._is_profiler_enabled else _NOTHING
