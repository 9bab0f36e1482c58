"""The pool, cache groups, prefixes, buckets and the checks of arguments. None of it needs a second process."""

import base64
import random
import re
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from deep_ep_py.kernels.pages import PageKernels, Runs
from deep_ep_py.kv import (
    Buckets,
    CacheGroup,
    KVCache,
    KVExchange,
    PageAllocator,
    PagePool,
    PoolFullError,
    Specialisation,
    StaticTables,
    address,
    plan,
)
from deep_ep_py.kv.regions import CacheLayout, heads_of
from tests.kv_cases import model, soon, v4_flash

ROOT = Path(__file__).parents[1]


def test_a_pool_is_aligned_and_rounds_up_to_whole_pages():
    pool = PagePool(1 << 30, 29_360_128, "cpu")
    assert pool.memory.shape == (37, 29_360_128) and pool.num_free == 37 and pool.memory.data_ptr() % (2 << 20) == 0
    first, second = pool.views([(2, 8), (4,)], torch.float32)
    assert second[3].data_ptr() - first[3].data_ptr() == 64 and first[3].data_ptr() == pool.memory[3].data_ptr()
    with pytest.raises(ValueError, match="of a page of 29360128"):
        pool.views([(29_360_128,), (1,)])


def test_pages_go_first_in_first_out_and_all_or_none():
    pool = PageAllocator(4)
    assert pool.take(3) == [0, 1, 2]
    pool.free([1])
    with pytest.raises(PoolFullError, match="3 pages were asked for, and 2 of 4 are free"):
        pool.take(3, timeout=0.01)
    assert pool.take(2) == [3, 1]
    pool.retain([0])
    pool.free([0])
    assert pool.num_free == 0
    for pages in ([0, 2, 0], [7]):
        with pytest.raises(ValueError, match="freed twice"):
            pool.free(pages)
    pinned = pool.pin([[0]])
    pool.free([0, 2])
    with pytest.raises(ValueError, match="freed twice"):  # a transfer's reference is not the caller's to drop
        pool.free([0])
    pool.unpin(pinned)
    assert pool.take(2) == [2, 0]
    with pytest.raises(ValueError, match="the pool has 4 in all"):
        pool.take(5)


def test_a_full_pool_serves_its_callers_in_turn():
    pool, served = PageAllocator(3), []
    pool.take(3)
    threads = [threading.Thread(target=lambda count=count: served.append(pool.take(count, 10))) for count in (2, 1)]
    for number, thread in enumerate(threads):
        thread.start()
        soon(lambda: len(pool._waiting) > number)  # noqa: B023
    pool.free([2])
    time.sleep(0.02)
    assert not served
    pool.free([0, 1])
    for thread in threads:
        thread.join()
    assert sorted(served) == [[1], [2, 0]]


def test_v4_flash_spans():
    cache = v4_flash(2, shrink=64)
    assert cache.spans(1000) == [range(4), range(13, 16), range(13, 16), range(248, 250), range(109, 125)]
    assert cache.spans(768, 256) == [range(1, 3), range(10, 12), range(10, 12), range(190, 192), range(80, 96)]
    assert not any(cache.spans(0)) and not any(cache.spans(1000, 1000))


def test_a_prefix_hit_needs_every_group():
    cache, prompt = v4_flash(800, shrink=64), list(range(1024))

    def remember(num_tokens, **keywords):
        with cache.allocate(prompt[:num_tokens], **keywords) as blocks:
            blocks.publish()
            return blocks

    remember(1000)  # the full group reaches 768, but the windows are those of token 1,000
    assert cache.prefix_hit(prompt) == 0
    remember(512)
    assert cache.prefix_hit(prompt) == 512  # 768 fails, so the boundary before it is tried
    computed = remember(1000, for_prefill=True)
    assert computed.num_cached_tokens == 512 and [table.count(0) for table in computed.tables] == [0, 6, 6, 126, 48]
    assert len(computed.held) == 2 + 2 + 2 + 2 + 16
    assert [cache.prefix_hit(prompt[:count]) for count in (1024, 769, 768, 767, 255, 0)] == [768, 768, 767, 512, 0, 0]
    assert cache.prefix_hit(prompt, salt="another tenant") == cache.prefix_hit([1, *prompt[1:]]) == 0
    cache.pool.take(799)
    assert cache.prefix_hit(prompt) == 0


@pytest.mark.parametrize("seed", range(5))
def test_random_requests_only_ever_share_pages_with_the_same_prefix(seed):
    dice, pool = random.Random(seed), PagePool(40, 1, "cpu")
    geometries = [(4, None), (2, 5), (3, 3)][seed % 2 :]
    cache = KVCache([CacheGroup(pool.views([(1,)]), size, window=window) for size, window in geometries], pool=pool)
    contents, live = {}, []
    for _ in range(400):
        prompt = [dice.random() < 0.05 for _ in range(dice.randrange(30))]
        try:
            blocks = cache.allocate(np.array(prompt, int), for_prefill=dice.random() < 0.5, timeout=0)
        except PoolFullError:
            live.pop(dice.randrange(len(live))).free()
            continue
        in_use = {page for other in live for table in other.tables for page in table}
        for group, table in enumerate(blocks.tables):
            for position, page in enumerate(table):
                content = group, position, prompt[: (position + 1) * geometries[group][0]]
                if page in blocks.held:
                    assert contents[page] == content
                elif page >= 0:
                    assert page not in in_use
                    contents[page] = content
            needed = cache.spans(-(-blocks.num_cached_tokens // 2) * 2)[group]
            assert all(table[position] in blocks.held or table[position] < 0 for position in needed)
        if dice.random() < 0.8:
            blocks.publish()
        live.append(blocks)
    for blocks in live:
        blocks.free()
    assert pool.num_free == 40


def test_every_head_comes_from_exactly_one_partner():
    for num_heads in (1, 2, 6, 8, 12):
        sizes = [size for size in range(1, 25) if not max(size, num_heads) % min(size, num_heads)]
        for senders, receivers in ((a, b) for a in sizes for b in sizes):
            for rank in range(receivers):
                receiver, heads = CacheLayout((), (), 1, rank, receivers), []
                for source in plan.partners(rank, receivers, senders):
                    assert rank in plan.partners(source, senders, receivers)
                    heads += plan.heads_from(CacheLayout((), (), 1, source, senders), receiver, num_heads)
                assert heads == list(heads_of(num_heads, rank, receivers))


def check_random_copies(kernels, seed, count):
    """Any range of any runs' stream, against a copy of one byte at a time."""
    dice = np.random.default_rng(seed)
    for _ in range(count):
        unit = dice.choice([1, 4, 16])
        sizes = unit * dice.integers(1, dice.choice([4, 300, 3000]), dice.integers(1, 5))
        gaps = unit * dice.integers(0, 2, (2, len(sizes)))
        starts, strides = (sizes + gaps).cumsum(1) - sizes, (sizes + gaps).sum(1)
        ids = [dice.permutation(12)[:9].tolist() for _ in range(2)]
        source = torch.from_numpy(dice.integers(1, 256, 12 * strides[0], np.uint8)).to(kernels.device)
        target = source.new_zeros(12 * strides[1])
        within = [
            np.concatenate([np.arange(at, at + size) for at, size in zip(side, sizes, strict=True)]) for side in starts
        ]
        streams = [(np.array(ids[side])[:, None] * strides[side] + within[side]).ravel() for side in range(2)]
        begin, end = sorted(unit * dice.integers(0, len(streams[0]) // unit + 1, 2))
        expected = target.clone()
        expected[streams[1][begin:end]] = source[streams[0][begin:end]]
        expected = expected.cpu()  # which also waits for a GPU's stream
        runs = Runs(starts[0], np.full_like(sizes, strides[0]), starts[1], np.full_like(sizes, strides[1]), sizes)
        kernels.bind(runs)(*ids, int(begin), int(end), source.data_ptr(), target.data_ptr(), 2)
        assert torch.equal(target.cpu(), expected)


def test_the_native_kernel_copies_any_range():
    check_random_copies(PageKernels(torch.device("cpu"), "native"), seed=0, count=200)


def test_buckets():
    assert Buckets(10000).prefill == Buckets(10000).decode == (4096, 8192, 10240)
    assert [Buckets(length).decode for length in (1, 4096, 8192)] == [(1024,), (4096,), (4096, 8192)]
    both = Buckets(4096, prefill=[9000, 512, 512], decode="2048, 1024")
    assert (both.prefill, both.decode) == ((512, 4096), (1024, 2048, 4096))
    assert Buckets(4096, prefill=[512]).decode == Buckets(4096, decode=[512]).prefill == (4096,)
    assert [both.pick("decode", count) for count in (0, 1023, 1024, 1500, 4095)] == [1024, 1024, 2048, 2048, 4096]
    assert both.pick("prefill", 0, 512) == 512
    for buckets, count in ((both, 4096), (Buckets(10000), 10000)):
        with pytest.raises(ValueError, match="do not fit the context length"):
            buckets.pick("decode", count)
    for bad, error in (("1024;2048", ValueError), ([0], ValueError), ([1.5], TypeError), (1024, TypeError)):
        with pytest.raises(error, match="decode"):
            Buckets(4096, decode=bad)


def test_buckets_for_decode_alone_give_distinct_specialisations():
    buckets, programs = Buckets(4096, decode="1024,2048,4096"), {"chunk": ("prefill", 1, 128), "step": ("decode", 1, 1)}
    assert buckets.specialisations(programs) == {
        Specialisation("prefill", 1, 128, 4096): "chunk",
        **{Specialisation("decode", 1, 1, bucket): "step" for bucket in (1024, 2048, 4096)},
    }
    with pytest.raises(ValueError, match="'step' and 'draft' are both"):
        buckets.specialisations(programs | {"draft": ("decode", 1, 1)})


def test_a_bucket_s_table_is_padded_stays_in_place_and_moves_only_real_pages():
    sides = [model(blocks=20, tokens=256, null_block=0) for _ in range(2)]
    tables = StaticTables(sides[1].cache, Buckets(4096, decode="1024,2048,4096"), "decode", batch=2)
    addresses = {bucket: table.data_ptr() for bucket, (table,) in tables.tables.items()}
    blocks = sides[1].cache.allocate(1500)
    bucket, (table,) = tables.fill([(blocks, 1500), ([9], 3)])
    assert bucket == 2048 and table.tolist() == [[1, 2, 3, 4, 5, 6, 0, 0], [9, 0, 0, 0, 0, 0, 0, 0]]
    with KVExchange(sides[0].cache) as prefill, KVExchange(sides[1].cache) as decode:
        decode.connect(prefill.address)
        sides[0].write(0, list(range(8, 14)))
        assert decode.pull(prefill.offer(range(8, 14), 1500).ticket, table[0]).wait()
    sides[1].check(0, blocks.tables[0])
    with pytest.raises(ValueError, match="2049 tokens need 9"):  # the next token would be written to the null block
        tables.fill([(blocks, 2048)])
    blocks.grow(2049)
    for count, expected in ((2048, 4096), (1024, 2048), (5, 1024)):
        bucket, (table,) = tables.fill([(blocks, count)])
        assert bucket == expected and table.data_ptr() == addresses[bucket] and not table[1].any()
    with pytest.raises(ValueError, match="null_block"):
        StaticTables(model().cache, Buckets(64), "decode")


@pytest.mark.parametrize(
    "layer, keywords, error, message",
    [
        (torch.zeros(2, 2, 4, 2, 8), {}, ValueError, "where the blocks are"),
        (torch.zeros(3, 3, 4, 2, 8), {}, ValueError, "not one of"),
        (torch.zeros(2, 5, 2, 4, 8), {}, ValueError, "transpose"),
        (torch.zeros(5, 8, 4).transpose(1, 2), {}, ValueError, "contiguous"),
        (torch.zeros(1, 8).expand(5, 8), {}, ValueError, "none 0"),
        (torch.zeros(0, 8), {}, ValueError, "no blocks"),
        (torch.zeros(5, 8, device="meta"), {}, TypeError, "no memory"),
        (torch.zeros(5, 4, 2, 8), {"num_heads": 8}, ValueError, "not an even share of 8"),
        (torch.zeros(5, 8), {"window": 0}, ValueError, "window is 0"),
        (np.zeros((5, 8)), {}, TypeError, "ndarray"),
        (None, {}, ValueError, "no tensors"),
    ],
)
def test_a_bad_cache_is_refused(layer, keywords, error, message):
    with pytest.raises(error, match=message):
        KVExchange(KVCache(CacheGroup([layer], 4, **keywords)))


def test_bad_blocks_are_refused_and_change_nothing():
    cache, other = v4_flash(9, shrink=64), model()
    with cache.allocate(1) as freed:
        pass
    with KVExchange(cache) as exchange:
        for blocks, num_tokens, error, message in [
            ([[1]] * 4, 1, ValueError, "4 tables, but the cache has 5 groups"),
            ([[1], [2], [3], [4], [5]], 5, ValueError, "Group 3's table has 1 blocks, but 5 tokens need 2"),
            ([[1], [2], [9], [4], [5]], 1, ValueError, "Group 2's table has block 9"),
            ([[1], [2], [-1], [4], [5]], 1, ValueError, "block -1"),
            ([[1], [2], [3], [4], [1]], 1, ValueError, "block 1 twice"),
            ([[1.0], [2], [3], [4], [5]], 1, TypeError, "integers"),
            ([1, 2, 3, 4, 5], 1, TypeError, "list of block ids"),
            ([[1]] * 5, None, TypeError, "num_tokens"),
            ([[1]] * 5, 1 << 40, ValueError, "num_tokens"),
            (freed, None, ValueError, "freed"),
            (other.cache.allocate(1), None, ValueError, "another cache"),
            (cache.allocate(1), 5, ValueError, "lack some for 5"),
        ]:
            with pytest.raises(error, match=message):
                exchange.reserve(blocks, num_tokens)
        with pytest.raises(ValueError, match="the pool has 8 in all"):
            cache.allocate(1 << 26)
        assert exchange.stats()["pending"] == 0 and cache.pool.num_free == 3


def test_bad_addresses_and_tickets_are_refused_with_their_cause():
    def packed(data):
        return "deep-ep-kv1:" + base64.urlsafe_b64encode(zlib.compress(data)).decode()

    with KVExchange(model().cache) as ours, KVExchange(model().cache) as theirs:
        assert len(ours.address) < 200
        for text, error, message in [
            (None, TypeError, "must be a string"),
            ("tcp://127.0.0.1:1", ValueError, "does not start with"),
            ("x" * (2 << 20), ValueError, "too long"),
            (theirs.address[:-8], ValueError, "end is missing"),
            (packed(bytes(50 << 20)), ValueError, "unpacks to too much"),
            (packed(b"[" * 100000), ValueError, "damaged"),
            (packed(b'["a", "b", []]'), ValueError, "hexadecimal"),
            (ours.address, ValueError, "own"),
        ]:
            with pytest.raises(error, match=message):
                ours.connect(text)
        ticket = theirs.offer([0], 1).ticket
        for text, error, message in [
            (7, TypeError, "must be a string"),
            (ticket + "\n", ValueError, "malformed"),
            (b"\xff\x00", ValueError, "malformed"),
            (ticket * 100, ValueError, "too long"),
            (ticket[:-1] + "99999999", ValueError, "the most is"),
            (ticket, ValueError, "which is not connected"),
            (theirs.reserve([0], 1).ticket, ValueError, r"goes to push\(\)"),
            (ours.offer([0], 1).ticket, ValueError, "this exchange itself"),
        ]:
            with pytest.raises(error, match=message):
                ours.pull(text, [1])

        dice, intact = random.Random(0), address.read_address(theirs.address)
        for _ in range(500):
            at = dice.randrange(len(theirs.address))
            try:
                found = address.read_address(theirs.address[:at] + chr(dice.randrange(200)) + theirs.address[at + 1 :])
            except ValueError:
                continue
            assert found == intact


def test_the_examples_in_the_manual():
    first, second = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    names = {}
    exec(first, names)
    assert names["sent"].state == "done" and names["sent"].num_blocks == 7
    cache = model(tokens=256, null_block=0).cache
    exec(second, names := {"cache": cache, "blocks": cache.allocate(1500)})
    assert names["bucket"] == 2048 and names["table"].shape == (8, 8)
