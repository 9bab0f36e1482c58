"""Replays a Mooncake request trace as KV traffic from a prefill job to a decode job, with prefix reuse on both."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.layout import ceil_div
from deep_ep_py.text import count
from deep_ep_py.trace.reader import BAD_VALUE, Problems, Record, TraceError, objects
from deep_ep_py.trace.replay.handoff import Group, Region, Side
from deep_ep_py.trace.replay.stage import Stage

TOKENS_PER_ID = 512
_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_MAX_TIMESTAMP_MS = 10**15


@dataclass(frozen=True, kw_only=True)
class CacheShape:
    """A trace says nothing of the model. The default is four layers of DeepSeek-V3's latent cache."""

    layers: int = 4
    token_bytes: int = 1152
    block_tokens: int = 64
    cache_tokens: int = 1 << 18

    def group(self) -> Group:
        block_tokens = check_int("--kv-block-tokens", self.block_tokens, 1, 1 << 16)
        shape = block_tokens, check_int("--kv-token-bytes", self.token_bytes, 1, 1 << 24)
        regions = [Region(layer, 1, shape) for layer in range(check_int("--kv-layers", self.layers, 1, 1 << 12))]
        most = block_tokens << 24
        return Group(
            block_tokens,
            None,
            check_int("--kv-cache-tokens", self.cache_tokens, block_tokens, most) // block_tokens,
            regions,
        )


class _Request(NamedTuple):
    start_ns: int
    token_ids: np.ndarray
    total_tokens: int


def is_mooncake(path: Path) -> bool:
    first = next(objects(path, Problems()), {}) if path.is_file() else {}
    return "format" not in first and "n" not in first and not first.keys().isdisjoint(_FIELDS)


def play(stage: Stage, on_read: Callable[[int], object], path: Path, shape: CacheShape) -> None:
    group = shape.group()
    stage.check_memory(2 * group.num_blocks * group.block_bytes)
    side = Side(stage, (1, 1), [group])
    num_requests = num_tokens = num_cached = 0
    for record in objects(path, stage.problems, on_read):
        try:
            request = _request(record, group.num_blocks * group.block_tokens)
        except BAD_VALUE as error:
            stage.problems.add(record["at"], f"the request is left out: {error}")
            continue
        with side.cache.allocate(request.token_ids) as blocks:
            pages = np.array(blocks.tables[0], np.int64)
            # Equal ids are equal prefixes, so a page that is reused holds what it would be given.
            marks = 1_000_003 * request.token_ids[:: group.block_tokens] + np.arange(len(pages))
            if side.is_sender:
                is_fresh = np.array([page not in blocks.held for page in blocks.tables[0]], bool)
                side.fill(0, pages[is_fresh], marks[is_fresh])
                blocks.publish()
            ns, num_bytes = side.hand_over(blocks, blocks.num_tokens, True, request.start_ns)
            if not side.is_sender:
                stage.add_time("kv_pull", {"bytes": num_bytes}, ns)
                if stage.settings.is_checked:
                    stage.check(record["at"], "kv_pull", blocks=side.holds(0, pages, marks))
                num_cached += len(blocks.held) * group.block_tokens
                blocks.grow(request.total_tokens)
        num_requests, num_tokens = num_requests + 1, num_tokens + len(request.token_ids)
    side.close()
    if not num_requests:
        raise TraceError("\n".join([*stage.problems.lines()[:10], f"{path} has no request that can be replayed."]))
    if not side.is_sender:
        stage.remarks.append(
            f"{count(num_requests, 'request')} had {count(num_tokens, 'prompt token')}. "
            f"The decode job held {num_cached:,} of them already ({num_cached / max(num_tokens, 1):.1%})."
        )


def _request(record: Record, cache_tokens: int) -> _Request:
    if missing := [name for name in _FIELDS if name not in record]:
        raise ValueError(f"it has no {missing[0]}")
    stamp, ids = record["timestamp"], record["hash_ids"]
    if type(stamp) not in (int, float) or not math.fabs(stamp) <= _MAX_TIMESTAMP_MS:
        raise ValueError(f"timestamp is {stamp!r}, but must be a number of milliseconds")
    num_tokens, num_generated = (_length(name, record[name]) for name in ("input_length", "output_length"))
    if num_tokens + num_generated > cache_tokens:
        raise ValueError(f"it has {num_tokens + num_generated} tokens, but --kv-cache-tokens is {cache_tokens}")
    if not isinstance(ids, list) or any(type(each) is not int for each in ids):
        raise ValueError("hash_ids must be a list of integers")
    if len(ids) != ceil_div(num_tokens, TOKENS_PER_ID):
        raise ValueError(f"it has {len(ids)} hash_ids for {num_tokens} tokens, but an id stands for {TOKENS_PER_ID}")
    tokens = np.array([each % (1 << 57) for each in ids], np.int64).repeat(TOKENS_PER_ID)[:num_tokens]
    return _Request(round(stamp * 10**6), tokens, num_tokens + num_generated)


def _length(name: str, value: object) -> int:
    """A table that went through pandas may have 512.0 for 512."""
    return check_int(name, int(value) if type(value) is float and value.is_integer() else value, 0, 1 << 62)
