"""Times the calls that move no tokens: the import, building buffers, a reset, and the KV cache's look-ups.

python benchmarks/basics.py
"""

import re
import subprocess
import sys

import harness
import torch
import torch.distributed as dist

from deep_ep_py import Buffer, ElasticBuffer
from deep_ep_py.kv import Buckets, CacheGroup, KVCache, PagePool, StaticTables

PROMPTS = (256, 8192, 81920)
BLOCK_TOKENS, BATCH = 16, 32


def import_times():
    """After torch's own import, which takes far longer."""
    found = {}
    for module in ("deep_ep_py", "deep_ep_py.kv", "deep_ep_py.nn"):
        command = [sys.executable, "-X", "importtime", "-c", f"import torch, {module}"]
        micros = int(re.search(r"\| *(\d+) \|.*\n$", subprocess.run(command, capture_output=True, text=True).stderr)[1])
        found[f"import {module}"] = {"deep_ep_py": {"median_us": micros, "p99_us": micros}}
    return found


def buffer_calls(ranks):
    group, hint = dist.group.WORLD, Buffer.get_low_latency_rdma_size_hint(128, 7168, ranks.size, 256)
    buffer = Buffer(group, 0, hint, True, device="cpu", enable_shrink=True)
    return {
        "build and destroy a Buffer": lambda _: Buffer(group, 0, hint, True, device="cpu").destroy(),
        "build and destroy an ElasticBuffer": lambda _: ElasticBuffer(group, hidden=7168, device="cpu").destroy(),
        "the low-latency size hint": lambda _: Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256),
        "ElasticBuffer's size hint": lambda _: ElasticBuffer.get_buffer_size_hint(group, 128, 7168, 8),
        "clean_low_latency_buffer": lambda _: buffer.clean_low_latency_buffer(128, 7168, 256),
        "low_latency_clean_mask_buffer": lambda _: buffer.low_latency_clean_mask_buffer(),
    }


def cache_calls(num_tokens):
    pool = PagePool(num_bytes=64 * (2 + num_tokens), page_bytes=64 * BLOCK_TOKENS // 2, device="cpu")
    cache = KVCache(CacheGroup(pool.views([(BLOCK_TOKENS, 16)], torch.bfloat16), BLOCK_TOKENS), pool=pool, null_block=0)
    prompt, buckets = list(range(num_tokens)), Buckets(2 * max(PROMPTS))
    blocks, tables = cache.allocate(prompt), StaticTables(cache, buckets, "decode", BATCH)
    blocks.publish()
    assert cache.prefix_hit(prompt) == num_tokens - 1
    return {
        f"pick a bucket, {num_tokens} tokens": lambda _: buckets.pick("decode", num_tokens),
        f"fill the tables of {BATCH} requests, {num_tokens} tokens": lambda _: tables.fill(
            [(blocks, num_tokens - 1)] * BATCH
        ),
        f"a whole prefix hit, {num_tokens} tokens": lambda _: cache.prefix_hit(prompt),
    }


def main():
    parser = harness.parser(__doc__)
    parser.set_defaults(seconds=0.3, device="cpu")
    ranks = harness.Ranks(parser.parse_args())
    calls = buffer_calls(ranks)
    for num_tokens in PROMPTS:
        calls |= cache_calls(num_tokens)
    results = {label: ranks.time({"deep_ep_py": call}) for label, call in calls.items()}
    ranks.finish(results | (import_times() if ranks.rank == 0 else {}), [])


if __name__ == "__main__":
    main()
