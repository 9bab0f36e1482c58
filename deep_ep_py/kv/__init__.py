"""Hands requests' KV caches from prefill jobs to decode jobs. `docs/serving.md` is the manual."""

from deep_ep_py.kv.buckets import Buckets, Specialisation, StaticTables
from deep_ep_py.kv.cache import Blocks, KVCache
from deep_ep_py.kv.exchange import KVExchange
from deep_ep_py.kv.groups import CacheGroup
from deep_ep_py.kv.ledger import TransferError
from deep_ep_py.kv.pool import PageAllocator, PagePool, PoolFullError, shared_zeros
from deep_ep_py.kv.transfer import Incoming, Outgoing, Transfer

__all__ = [
    "Blocks",
    "Buckets",
    "CacheGroup",
    "Incoming",
    "KVCache",
    "KVExchange",
    "Outgoing",
    "PageAllocator",
    "PagePool",
    "PoolFullError",
    "Specialisation",
    "StaticTables",
    "Transfer",
    "TransferError",
    "shared_zeros",
]
