"""The kernel of a gateway: it sums the rows that this host's ranks have for each token of another host's rank."""

import triton
import triton.language as tl

from deep_ep_py.kernels.interface import CombineArgs
from deep_ep_py.kernels.triton import numerics, peers, reports, routing, signals
from deep_ep_py.kernels.triton.combine_receive import sum_weights
from deep_ep_py.kernels.triton.combine_send import ONE, describe, waiting_rows
from deep_ep_py.kernels.triton.primitives import any_of, share_of
from deep_ep_py.kernels.triton.rows import add_rows
from deep_ep_py.kernels.triton.spec import Launch


@triton.jit
def combine_forward(s: Launch, a: CombineArgs, F: tl.constexpr) -> None:
    """For each rank that this one is the gateway of, every program sums a run of the round's tokens."""
    if routing.is_round_needed(s, a, F):
        sequence, is_ready = signals.await_messages(s, F.NEIGHBOURS, tl.zeros((), tl.int64), F)
        peer = tl.zeros((), tl.int32)
        while is_ready & (peer < F.R):
            if peers.is_in(s, F.GATHERED, peer, F):
                count = tl.zeros((), tl.int64)
                if peers.entry(s, F.HOLDER, peer, -1, F) == s.rank:
                    count = _sum_share(s, a, sequence, peer, F)
                if tl.program_id(0) == tl.num_programs(0) - 1:
                    describe(s, a, peer, sequence, count, (s.rank * s.part_bytes, count), F)
            peer += 1
        signals.post(s, F.GATHERED, sequence, F)


@triton.jit
def _sum_share(s: Launch, a: CombineArgs, sequence: tl.tensor, peer: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Returns the records of the message up to the end of this program's run."""
    neighbours = peers.entry(s, F.NEIGHBOUR, tl.arange(0, F.HP), -1, F)
    indexes, records = waiting_rows(s, a, peers.mapped(s, neighbours, F), peer, sequence, F)
    token, stop = share_of(a.round_tokens, tl.program_id(0), tl.num_programs(0))
    start, count = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while start < token:
        tokens = (start + tl.arange(0, F.scan_tokens))[:, None]
        earlier = tl.load(indexes[None, :] + tokens, mask=(tokens < token) & (neighbours >= 0)[None, :], other=-1)
        count += tl.sum((tl.max(earlier, axis=1) >= 0).to(tl.int64))
        start += F.scan_tokens

    message = signals.outbox(s, peer, sequence, s.rank * s.part_bytes, F)
    while token < stop:
        places = tl.load(indexes + token, mask=neighbours >= 0, other=-1).to(tl.int64)
        is_bad = (places < -1) | (places >= a.round_tokens)
        if any_of(is_bad):
            reports.fail(s, F.CORRUPT, tl.max(tl.where(is_bad, neighbours, 0)), 0, F)
        elif any_of(places >= 0):
            rows, record = tl.where(places >= 0, records + places * F.record_bytes, 0), message + count * F.record_bytes
            for tile in range(F.num_tiles):
                total = tl.zeros([F.tile_groups, F.GROUP], tl.float32)
                total = add_rows(total, rows, tl.full([F.HP], ONE, tl.int32), tile, F.HP, False, F)
                numerics.store_tile(record, tile, total, True, F)
            if F.has_weights:
                sum_weights(record + F.extras_offset, rows, F.HP, count >= 0, F)
            count += 1
        token += 1
    return count
