"""The part of `Buffer` that leads to the KV exchange."""

from typing import TYPE_CHECKING, Any

from deep_ep_py.endpoint import Endpoint

if TYPE_CHECKING:
    from deep_ep_py.kv import KVCache, KVExchange


class KVAccess(Endpoint):
    def kv_exchange(self, cache: "KVCache", **keywords: Any) -> "KVExchange":
        """A `deep_ep_py.kv.KVExchange(cache, **keywords)` with this buffer's options. It may outlive the buffer.

        Each rank is a job of its own, as under data-parallel attention, unless `tp_group=` says which split the heads.
        """
        from deep_ep_py.kv import KVExchange  # most users of a buffer never need it

        return KVExchange(cache, **{"options": self._session.options, **keywords})
