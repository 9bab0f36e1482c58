"""Mixture-of-experts dispatch and combine, with DeepEP's interface."""

import importlib
from types import ModuleType

import torch

from deep_ep_py.buffer import Buffer
from deep_ep_py.config import Config
from deep_ep_py.elastic import ElasticBuffer, EPHandle
from deep_ep_py.errors import EvictedError, ExchangeError, ExchangeTimeoutError, MismatchError, RankLostError
from deep_ep_py.events import EventHandle, EventOverlap
from deep_ep_py.experts import Placement, rebalance_experts
from deep_ep_py.options import Options

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "EvictedError",
    "ExchangeError",
    "ExchangeTimeoutError",
    "MismatchError",
    "Options",
    "Placement",
    "RankLostError",
    "rebalance_experts",
    "topk_idx_t",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("kv", "nn"):  # they take a while to import, so they wait until they are used
        return importlib.import_module(f"deep_ep_py.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
