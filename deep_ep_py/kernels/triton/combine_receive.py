"""The receive kernel of a combine. Where each row lies follows from this rank's own ids, not from a message."""

import triton
import triton.language as tl

from deep_ep_py.kernels.interface import CombineArgs
from deep_ep_py.kernels.triton import numerics, reports, routing, signals
from deep_ep_py.kernels.triton.combine_send import ONE, saved_choices
from deep_ep_py.kernels.triton.peers import is_masked, via
from deep_ep_py.kernels.triton.primitives import any_of, element, flag, pointer, share_of
from deep_ep_py.kernels.triton.rows import add_rows
from deep_ep_py.kernels.triton.spec import Launch


@triton.jit
def combine_receive(s: Launch, a: CombineArgs, F: tl.constexpr) -> None:
    """Each program sums a share of the channels of a run of tokens. After a failure the sums are empty."""
    is_needed = routing.is_round_needed(s, a, F)
    begin, end = routing.round_range(s, a)
    program, columns = tl.program_id(0), tl.cast(s.num_column_shares, tl.int32)
    token, stop = share_of(end - begin, program // columns, tl.num_programs(0) // columns)
    token, stop = begin + token, begin + stop
    next_records, next_rows, counts = routing.scan_round(s, a.sent, (begin, token, end), True, F.by_host, F)
    sequence, is_ready = tl.zeros((), tl.int64), is_needed
    if is_needed:
        sequence, is_ready = signals.await_messages(s, F.MESSAGES, a.wait_stats, F)
    if not F.by_pick:
        ranks = tl.arange(0, F.RP)
        is_bad = is_ready & (counts != signals.count_from(s, ranks, sequence, F)) & ~is_masked(s, ranks, F)
        if any_of(is_bad):
            reports.fail(s, F.CORRUPT, tl.min(tl.where(is_bad, ranks, F.R)), 0, F)

    slot, picks = s.base + signals.slot_offset(s, sequence, F), tl.arange(0, F.KP)
    while token < stop:
        ids = tl.load(routing.saved_picks(a.sent, token, F) + picks, mask=picks < F.K, other=-1)
        owners = routing.owner_of(routing.valid_ids(ids, F), F)
        owners = tl.where(is_masked(s, owners, F), -1, via(s, owners, F) if F.by_host else owners)
        earlier = routing.earlier_equal(owners)
        if F.by_pick:
            rows = slot + (routing.look_up(next_rows, owners) + earlier).to(tl.int64) * F.record_bytes
            rows += signals.pick_rows_offset(s, owners, F)
            choices = saved_choices(s, a, sequence, token, F)
            rows = routing.look_up(tl.where(owners >= 0, rows, 0), tl.load(choices, mask=picks < F.K, other=-1))
            weights = tl.load(choices + 1, mask=picks < F.K, other=0)
        else:
            records = routing.look_up(next_records, owners).to(tl.int64)
            rows = _in_rank_order(slot + owners.to(tl.int64) * s.part_bytes + records * F.record_bytes, owners, earlier)
            weights = tl.full([F.KP], ONE, tl.int32)
        _sum_token(a, token, tl.where(is_ready, rows, 0), weights, (program % columns, columns), F)
        picks_per_rank = routing.tally(owners, F.RP)
        next_records += (picks_per_rank > 0).to(tl.int32)
        next_rows += picks_per_rank
        token += 1

    if is_needed:  # noqa: SIM102 (Triton's `and` would run both sides)
        if signals.is_last_program(s, F):  # noqa: SIM102
            if not reports.has_failed(s, F):
                signals.give_credit(s, sequence, F)


@triton.jit
def _in_rank_order(rows: tl.tensor, owners: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """Keeps one of `rows` for each rank, sorted by rank, at the front."""
    is_first, picks = (owners >= 0) & (earlier == 0), tl.arange(0, rows.shape[0])
    places = tl.sum((is_first[None, :] & (owners[None, :] < owners[:, None])).to(tl.int32), axis=1)
    return tl.sum(tl.where(is_first[None, :] & (places[None, :] == picks[:, None]), rows[None, :], 0), axis=1)


@triton.jit
def sum_weights(out: tl.tensor, records: tl.tensor, count: tl.constexpr, mask: tl.tensor, F: tl.constexpr) -> None:
    """Adds the weights that travel with the first `count` of `records`."""
    picks, sums = tl.arange(0, F.KP), tl.zeros([F.KP], tl.float32)
    is_mine = (picks < F.K) & flag(mask)
    for index in range(count):
        record = element(records, index)
        weights = pointer(record + F.extras_offset, tl.float32) + picks
        sums += tl.load(weights, mask=is_mine & flag(record != 0), other=0.0)
    tl.store(pointer(out, tl.float32) + picks, sums, mask=is_mine)


@triton.jit
def _sum_token(
    a: CombineArgs, token: tl.tensor, rows: tl.tensor, weights: tl.tensor, share: tl.tuple, F: tl.constexpr
) -> None:
    tile, step = share
    offset = token * F.token_bytes
    if F.has_weights and not F.padded:
        sum_weights(a.out_weights + token * (4 * F.K), rows, F.num_terms, tile == 0, F)
    while tile < F.num_tiles:
        total = tl.zeros([F.tile_groups, F.GROUP], tl.float32)
        if not F.padded:
            total += numerics.load_tile(a.bias_0 + offset, tile, flag(a.bias_0 != 0), F)
            total += numerics.load_tile(a.bias_1 + offset, tile, flag(a.bias_1 != 0), F)
        total = add_rows(total, rows, weights, tile, F.num_terms, F.use_logfmt, F)
        numerics.store_tile(a.out + offset, tile, total, True, F)
        tile += step
