"""`ElasticBuffer` against the oracle."""

import itertools
import random
import time

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import ElasticBuffer, ExchangeError
from tests import oracle
from tests.cases import Case, Expected, assert_same, run_expert
from tests.ranks import on_ranks
from tests.test_high_throughput import SMALL_BYTES, payloads


def _dispatch(world, buffer, expected, **options):
    *outputs, event = buffer.dispatch(
        *world.put(*expected.mine),
        num_experts=expected.case.num_experts,
        num_max_tokens_per_rank=expected.case.max_tokens,
        expert_alignment=expected.alignment,
        **options,
    )
    event.current_stream_wait()
    return outputs


def _check_handle(handle, expected, do_expand, do_cpu_sync):
    counts, sources = [len(group) for group in expected.groups], [source for source, _ in expected.pairs]
    ends = [
        start + size for start, size in zip(expected.starts, counts if do_expand else expected.aligned, strict=True)
    ]
    assert handle.num_recv_tokens_per_expert_list == (expected.aligned if do_cpu_sync else [])
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
    assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [
        sum(source <= rank for source in sources) for rank in range(expected.world.size)
    ]
    assert handle.recv_src_metadata[: len(sources), 0].tolist() == [
        source * expected.case.max_tokens + token for source, token in expected.pairs
    ]
    assert handle.expert_alignment == expected.alignment and handle.num_sms > 0
    assert_same(handle.topk_idx, expected.mine[1])


def _random_cases(world):
    for seed in range(40 if world.is_fast else 10 // world.size):
        choose = random.Random(seed)
        case = Case.random(100 * world.size + seed, 60 if world.is_fast else 14)
        options = {"do_cpu_sync": seed % 2 == 0, "async_with_compute_stream": choose.random() < 0.5}
        yield Expected(world, case, choose.choice([1, 4, 16])), options


@on_ranks(2, 3)
def test_compact(world):
    buffer = world.elastic(SMALL_BYTES)
    for expected, options in _random_cases(world):
        recv_x, recv_ids, recv_weights, handle = _dispatch(world, buffer, expected, **options)
        assert len(recv_x) == (len(expected.pairs) if options["do_cpu_sync"] else world.size * expected.case.max_tokens)
        expected.check_by_rank(recv_x, recv_ids, recv_weights)
        _check_handle(handle, expected, False, options["do_cpu_sync"])
        combined, _, _ = buffer.combine(world.put(run_expert(recv_x.cpu(), world.rank)), handle)
        assert_same(combined, expected.combined_by_rank())


@on_ranks(1, 2, 3)
def test_expanded(world):
    buffer = world.elastic(SMALL_BYTES)
    for expected, options in _random_cases(world):
        case, alignment, num_local = expected.case, expected.alignment, len(expected.experts)
        recv_x, recv_ids, recv_weights, handle = _dispatch(
            world, buffer, expected, do_expand=True, do_zero_padding=True, **options
        )
        worst = world.size * case.max_tokens * min(case.num_topk, num_local) + (alignment - 1) * num_local
        assert len(recv_x) == (sum(expected.aligned) if options["do_cpu_sync"] else -(-worst // alignment) * alignment)
        assert recv_ids is None
        expected.check_expanded(recv_x, expected.xs, recv_weights)
        _check_handle(handle, expected, True, options["do_cpu_sync"])

        rows, row_weights = torch.full_like(recv_x, torch.nan), torch.full_like(recv_weights, torch.nan)
        for expert, start, pairs, size in zip(
            expected.experts, expected.starts, expected.groups, expected.aligned, strict=True
        ):
            end = start + len(pairs)
            assert not recv_x[end : start + size].any() and not recv_weights[end : start + size].any()
            rows[start:end], row_weights[start:end] = run_expert(recv_x[start:end].cpu(), expert), expert + 1
        x, ids, _ = expected.mine
        combined, weights, _ = buffer.combine(rows, handle, row_weights, bias=world.put(x))
        is_repeat = (ids[:, :, None] == ids[:, None, :]).tril(-1).any(2)
        outputs, once = [run_expert(x, picks) for picks in ids.T.contiguous()], ids.masked_fill(is_repeat, -1)
        ones = torch.ones(ids.shape)
        assert_same(combined, oracle.combine_by_rank(outputs, once, ones, world.size, case.num_experts, biases=[x]))
        assert_same(weights, (ids + 1).float())


@pytest.mark.parametrize("do_expand", [False, True])
@on_ranks(2)
def test_cached_handles_and_column_major_scales(world, do_expand):
    buffer, expected = world.elastic(20 << 10), Expected(world, Case(tokens=(7, 3), max_tokens=7), 4)
    stats = world.put(torch.zeros(4, dtype=torch.int32))
    *_, handle = _dispatch(world, buffer, expected, do_expand=do_expand, cumulative_local_expert_recv_stats=stats)
    assert stats.tolist() == list(map(len, expected.groups))
    kinds = zip(*(payloads(rank, len(x))[1:4] for rank, x in enumerate(expected.xs)), strict=True)
    for by_rank, column_major in itertools.product(kinds, (True, False)):
        received, _, _, again, _ = buffer.dispatch(
            world.put(*by_rank[world.rank]),
            handle=handle,
            do_zero_padding=True,
            use_tma_aligned_col_major_sf=column_major,
        )
        assert again is handle
        assert (
            received[1].stride() == (1, -(-len(received[1]) // 4) * 4) if column_major else received[1].is_contiguous()
        )
        for output, sent in zip(received, zip(*by_rank, strict=True), strict=True):
            if not do_expand:
                assert_same(output, oracle.gather(sent, expected.pairs))
                continue
            expected.check_expanded(output, sent)
            for start, pairs, size in zip(expected.starts, expected.groups, expected.aligned, strict=True):
                gap = output[start + len(pairs) : start + size]
                assert not gap.view(torch.int32 if gap.itemsize == 4 else torch.uint8).any()


@on_ranks(2)
def test_ranks_may_differ_in_their_token_limit(world):
    case = Case(tokens=(9, 2), max_tokens=(9, 2)[world.rank])
    buffer = ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=case.max_tokens, hidden=256, device=world.device)
    assert buffer.num_bytes == ElasticBuffer.get_buffer_size_hint(dist.group.WORLD, 10**6, 256)
    assert buffer.num_max_tokens_per_rank == 9
    assert buffer.get_physical_domain_size() == ((2, 1) if world.backend == "network" else (1, 2))
    assert buffer.get_logical_domain_size() == (1, 2)
    expected = Expected(world, case)
    recv_x, recv_ids, recv_weights, handle = _dispatch(world, buffer, expected, previous_event=buffer.capture())
    expected.check_by_rank(recv_x, recv_ids, recv_weights)
    assert handle.num_sms == buffer.get_theoretical_num_sms(8, 3)


@on_ranks(2)
def test_a_limit_that_is_too_low_for_a_peers_tokens(world):
    buffer = world.elastic(num_max_tokens_per_rank=6)
    expected = Expected(world, Case(tokens=(1, 3), max_tokens=(1, 3)[world.rank], only_expert=0))
    with pytest.raises(ExchangeError, match="rank 0 needs 4 rows for what it receives, but its outputs have 2"):
        for _ in range(3):
            _dispatch(world, buffer, expected, do_expand=True, do_cpu_sync=False)
            buffer.synchronize()


@on_ranks(2)
def test_barrier(world, tmp_path):
    buffer = world.elastic()
    if world.rank == 1:
        time.sleep(0.5)
        (tmp_path / "arrived").touch()
    buffer.barrier(with_cpu_sync=True)
    assert (tmp_path / "arrived").exists()
