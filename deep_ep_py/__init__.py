"""Mixture-of-experts dispatch and combine, with DeepEP's interface."""

import torch

from deep_ep_py.buffer import Buffer
from deep_ep_py.config import Config
from deep_ep_py.elastic import ElasticBuffer, EPHandle
from deep_ep_py.errors import ExchangeError, ExchangeTimeoutError, MismatchError, RankLostError
from deep_ep_py.events import EventHandle, EventOverlap
from deep_ep_py.options import Options

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "ExchangeError",
    "ExchangeTimeoutError",
    "MismatchError",
    "Options",
    "RankLostError",
    "topk_idx_t",
]
