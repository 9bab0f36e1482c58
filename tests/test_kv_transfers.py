"""Hand-offs between real processes, over every link."""

import itertools
import json
import os
import random
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import ExchangeTimeoutError, Options
from deep_ep_py.kv import CacheGroup, KVCache, KVExchange, PagePool, PoolFullError
from deep_ep_py.links.channel import BOX_BYTES, NUM_BOXES
from tests.kv_cases import LAYOUTS, V4_FLASH, hand_over, meet, model, soon, tell, v4_flash
from tests.ranks import on_ranks

DEVICES = ("native", "triton", "cuda")
FAST = ("native", "cuda")


def links_of(world):
    return ["auto", "torch", "nixl"] if world.backend == "native" else ["auto", "torch"]


def link_used(exchange):
    (name,) = set(exchange.stats()["links"].values())
    return name


@on_ranks(2, backends=DEVICES)
def test_any_layout_reaches_any_other(world):
    pairs = [*itertools.product(LAYOUTS[:5], repeat=2), ("scales", "scales"), ("mla", "mla")]
    if world.backend == "triton":
        pairs = [pairs[1], pairs[3], *pairs[-2:]]
    for seed, pair in enumerate(pairs):
        is_shared = seed % 3 != 1
        ours = model(pair[world.rank], device=world.device, shared=is_shared, dim=576 if "mla" in pair else 8)
        with meet(world, ours.cache) as exchange:
            table = random.Random(seed + 100 * world.rank).sample(range(12), 3)
            if world.rank == 0:
                ours.write(seed, table)
            assert hand_over(world, exchange, ("push", "pull")[seed % 2], table, 9).wait()
            ours.check(seed, table)
            if world.rank:
                on_cpu = "shared memory" if is_shared else "process memory"
                assert link_used(exchange) == ("CUDA IPC" if world.backend == "cuda" else on_cpu)
            dist.barrier()


@on_ranks(2, backends=DEVICES)
def test_windows_null_blocks_and_held_blocks_do_not_move(world):
    for link in links_of(world):
        ours = model(LAYOUTS[world.rank], device=world.device, window=10, null_block=0)
        with meet(world, ours.cache, link) as exchange:
            mine = [[1, 2, 3, 4, 5, 6], [11, 9, 7, 8, 10, 3]][world.rank]
            cases = [  # what each side passes, more keywords, and the positions that move
                ("push", mine, {}, [2, 3, 4, 5]),
                ("pull", torch.tensor(mine[2:]), {}, [2, 3, 4, 5]),
                ("pull", [[0, 0, *mine[2:], 0, 0]], {"held_tokens": 17}, [4, 5]),
                ("push", mine, {"held_tokens": 21}, []),
                ("push", [*mine[: 3 + world.rank], 0, *mine[4 + world.rank :]], {}, [2, 5]),
            ]
            for seed, (mode, blocks, keywords, moved) in enumerate(cases):
                if world.rank == 0:
                    ours.write(seed, mine)
                transfer = hand_over(world, exchange, mode, blocks, 21, receiver=keywords)
                assert transfer.wait() and transfer.poll() and transfer.state == "done"
                assert (transfer.num_blocks, transfer.num_bytes) == (len(moved), len(moved) * 512)
                ours.check(seed, mine, moved if world.rank else None)
            if world.rank:
                assert transfer.skipped_blocks == [[8]]
                assert link == "auto" or link_used(exchange).lower() == link
            dist.barrier()


@on_ranks(2, backends=FAST)
def test_pages_larger_than_a_box_and_odd_sizes(world):
    """On a GPU, the last case has the sender's cache on the CPU."""
    sizes = [NUM_BOXES * BOX_BYTES + 3, 1, 65537]
    for link, device in [(link, world.device) for link in links_of(world)] + [
        ("auto", ["cpu", world.device][world.rank])
    ]:
        pool = PagePool(5 * sum(sizes), sum(sizes), device)
        first, second, third = pool.views([(size,) for size in sizes])
        cache = KVCache(CacheGroup([first, None, (second, None, third)], 16), pool=pool)
        truth = torch.randint(256, (4, sum(sizes)), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        table = [[0, 1, 2, 4], [3, 4, 1, 0]][world.rank]
        if world.rank == 0:
            pool.memory[table] = truth.to(device)
        torch.set_num_threads(2)
        with meet(world, cache, link, options=Options()) as exchange:
            assert hand_over(world, exchange, "pull", table, 64).wait()
            assert torch.equal(pool.memory[table].cpu(), truth) and not pool.memory[3 - world.rank].any()
            dist.barrier()


@on_ranks(2, backends=FAST)
def test_v4_flash_moves_window_tails_and_reuses_prefixes(world):
    for link in links_of(world):
        cache = v4_flash(400, shrink=1 if link == "auto" else 16, device=world.device)
        memory, sizes = cache.pool.memory, [sum(each.shape[1] for each in group.layers) for group in cache.groups]

        def marks(blocks):
            for group, span in enumerate(cache.spans(blocks.num_tokens)):  # noqa: B023
                for position in span:
                    yield memory[blocks.tables[group][position], : sizes[group]], 1 + (50 * group + position) % 255  # noqa: B023

        with meet(world, cache, link) as exchange:
            # The second prompt is the first again: only its partial blocks move. The third shares 3 full-group blocks.
            for prompt, counts in [
                (range(1000), [4, 3, 3, 2, 16]),
                (range(1000), [1, 1, 1, 0, 0]),
                ([*range(800), *range(224)], [1, 2, 2, 2, 16]),
            ]:
                with cache.allocate(list(prompt) if world.rank else len(prompt)) as blocks:
                    if world.rank == 0:
                        for page, mark in marks(blocks):
                            page.fill_(mark)
                    transfer = hand_over(world, exchange, "push", blocks)
                    assert transfer.wait()
                    assert transfer.num_blocks == sum(counts)
                    assert transfer.num_bytes == sum(count * size for count, size in zip(counts, sizes, strict=True))
                    assert all((page == mark).all() for page, mark in marks(blocks))
            assert cache.pool.num_free == 399
            if link == "auto":
                assert sizes == [sum(each) for _, _, each in V4_FLASH]
            dist.barrier()


@on_ranks(6, backends=FAST)
def test_unequal_tensor_parallelism(world):
    """Each pair of jobs sends in both directions. With 2 and 4 ranks and 8 heads, rank 3 gets heads 6 and 7."""
    cases = [(2, 8, "auto"), (2, 2, "torch"), (2, "mla", "auto"), (1, 10, "auto"), (3, 6, "auto"), (2, 4, "nixl")]
    for seed, (first_size, heads, link) in enumerate(cases):
        groups = [dist.new_group(ranks) for ranks in (list(range(first_size)), list(range(first_size, 6)))]
        side = int(world.rank >= first_size)
        group, leaders = groups[side], (0, first_size)
        layout = "mla" if heads == "mla" else LAYOUTS[(seed + 3 * side) % 5]
        ours = model(layout, device=world.device, tp=(group.rank(), group.size()), num_heads=heads)
        os.environ["UCX_NET_DEVICES"] = "lo"
        with KVExchange(ours.cache, tp_group=group, link=link, timeout=60) as exchange:
            exchange.connect([tell(exchange.address, leader) for leader in leaders][1 - side])
            for source, mode in itertools.product((0, 1), ("push", "pull")):
                table, is_sender = random.Random(world.rank).sample(range(12), 3), side == source
                if is_sender:
                    ours.write(seed, table)
                issuer = source if mode == "pull" else 1 - source
                issue, use = (exchange.offer, exchange.push) if is_sender else (exchange.reserve, exchange.pull)
                name = f"{source} {mode}"
                transfer = issue(table, 10, request=name) if world.rank == leaders[issuer] else None
                ticket = tell(transfer and transfer.ticket, leaders[issuer])
                if side != issuer:
                    transfer = use(ticket, table)
                dist.barrier()  # so the ticket reaches the issuer's other ranks before they have made it
                transfer = transfer or issue(table, 10, request=name)
                assert transfer.ticket == ticket and transfer.wait()
                ours.check(seed, table)
            if seed == 0 and world.rank == 5:
                assert ours.heads == slice(6, 8) and {rank for _, rank in exchange.stats()["links"]} == {1}
            dist.barrier()


@on_ranks(2, backends=FAST)
def test_layers_move_in_the_background_while_later_ones_are_computed(world):
    for link, mode in zip(links_of(world), itertools.cycle(("push", "pull"))):
        ours, table = model(layers=3, device=world.device), [[5, 1], [2, 7]][world.rank]
        with meet(world, ours.cache, link) as exchange:
            transfer = hand_over(world, exchange, mode, table, 8, sender={"layerwise": True})
            for layer in range(3):
                if world.rank == 0:
                    ours.write(0, table, only=(2 * layer, 2 * layer + 1))
                    transfer.layer_done(layer)
                else:
                    soon(lambda: transfer.num_bytes == 512 * (layer + 1))  # noqa: B023
                    assert layer == 2 or not (transfer.poll() or transfer.wait(0.01))
                dist.barrier()
            soon(lambda: transfer.state == "done")  # noqa: B023
            ours.check(0, table)


@on_ranks(4, backends=("native",))
def test_many_prefills_serve_many_decodes_that_come_and_go(world):
    ours, is_prefill = model(blocks=16), world.rank < 2
    exchange = KVExchange(ours.cache, timeout=30)
    for turn in range(3):
        if world.rank == turn + 1:
            exchange.close()
            exchange = KVExchange(ours.cache, timeout=30)
        tables = [[4 * other, 4 * other + 2] for other in range(2)]
        offers = [None, None]
        if is_prefill:
            for decode, table in enumerate(tables):
                ours.write(2 * world.rank + decode + turn, table)
            offers = transfers = [exchange.offer(table, 8) for table in tables]
        news = [None] * 4
        dist.all_gather_object(news, (exchange.address, [offer and offer.ticket for offer in offers]))
        if is_prefill:
            assert all(transfer.wait() for transfer in transfers)
        else:
            for prefill, (address, tickets) in enumerate(news[:2]):
                exchange.connect(address)
                assert exchange.pull(tickets[world.rank - 2], tables[prefill]).wait()
                ours.check(2 * prefill + world.rank - 2 + turn, tables[prefill])
        soon(lambda: len(exchange.stats()["links"]) == 2)  # noqa: B023
        dist.barrier()


@on_ranks(2, backends=("native",))
def test_back_pressure(world):
    ours = model(blocks=4)
    with meet(world, ours.cache, max_transfers=1) as exchange:
        if world.rank == 0:
            with ours.cache.allocate(16) as blocks:
                first = exchange.offer(blocks)
            with pytest.raises(PoolFullError):  # the offer holds them
                ours.cache.allocate(1, timeout=0.02)
            with pytest.raises(ExchangeTimeoutError, match="max_transfers is 1"):
                exchange.offer([0], 1, timeout=0.02)
            tell(first.ticket)
            second = exchange.offer([], 0)
            assert first.state == "done" and ours.cache.allocate(16, timeout=0) and second.cancel()
        else:
            ticket = tell()
            time.sleep(0.05)
            assert exchange.pull(ticket, [0, 1, 2, 3]).wait()
        dist.barrier()


@on_ranks(2, backends=("native",))
def test_both_sides_log_a_transfer_and_name_it_in_the_profiler(world):
    with tempfile.TemporaryDirectory() as folder:
        ours = model()
        with meet(world, ours.cache, options=Options(trace_dir=folder)) as exchange:
            with torch.profiler.profile() as profile, ours.cache.allocate([987654] * 7) as blocks:
                assert hand_over(world, exchange, "pull", blocks).wait()
            exchange.offer([3], 1).cancel()
            dist.barrier()
        text = "".join(path.read_text() for path in Path(folder).glob("*.jsonl"))
    records = {record.get("outcome"): record for record in map(json.loads, text.splitlines())}
    op, direction = [("kv_offer", "sent"), ("kv_pull", "received")][world.rank]
    expected = {"op": op, "direction": direction, "blocks": [[0, 1]], "bytes": 1024, "num_tokens": 7, "peer_ranks": [0]}
    assert records["ok"].items() >= expected.items() and records["cancelled"]["blocks"] == [[3]]
    assert '"block_tokens":4' in text and "987654" not in text
    assert f"deep_ep_py.{op}" in {event.name for event in profile.events()}


@on_ranks(4, backends=FAST)
def test_jobs_with_expert_parallelism_reach_it_from_their_buffers(world):
    """Ranks 0 and 1 prefill, and 2 and 3 decode. Each job dispatches tokens while its blocks move."""
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][world.rank // 2]
    ours, table = model(device=world.device), [world.rank, 7]
    with world.buffer(group=group, timeout=45) as buffer, buffer.kv_exchange(ours.cache) as exchange:
        assert exchange._timeout_secs == 45
        if world.rank < 2:
            ours.write(world.rank, table)
        transfer = exchange.offer(table, 8) if world.rank < 2 else None
        news = [None] * 4
        dist.all_gather_object(news, transfer and (exchange.address, transfer.ticket))
        if world.rank >= 2:
            exchange.connect(news[3 - world.rank][0])
            transfer = exchange.pull(news[3 - world.rank][1], table)
        x, ids, weights = world.put(torch.ones(1, 128).bfloat16(), torch.tensor([[0, 1]]), torch.ones(1, 2))
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 1, 2, use_fp8=False)
        assert buffer.low_latency_combine(rows, ids, weights, handle)[0].equal(2 * x) and transfer.wait()
        ours.check(min(world.rank, 3 - world.rank), table)
        dist.barrier()
