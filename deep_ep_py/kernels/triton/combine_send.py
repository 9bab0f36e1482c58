"""The send kernel of a combine: the experts' rows go back to their tokens' ranks."""

import triton
import triton.language as tl

from deep_ep_py.kernels.interface import CombineArgs
from deep_ep_py.kernels.triton import numerics, reports, routing, signals
from deep_ep_py.kernels.triton.peers import is_in, is_masked
from deep_ep_py.kernels.triton.primitives import any_of, element, pointer, share_of
from deep_ep_py.kernels.triton.rows import add_rows, copy_row
from deep_ep_py.kernels.triton.spec import Launch

ONE = tl.constexpr(0x3F800000)  # the bits of a weight of 1


@triton.jit
def combine_send(s: Launch, a: CombineArgs, F: tl.constexpr) -> None:
    """The entries from each rank are divided among as many programs as there are for each rank."""
    if routing.is_round_needed(s, a, F):
        sequence, has_credit = signals.await_credit(s, F)
        if has_credit:
            num_shares, item = tl.maximum(tl.num_programs(0) // F.R, 1), tl.program_id(0)
            while item < F.R * num_shares:
                _return_share(s, a, sequence, ((item + s.rank + 1) % F.R, item // F.R, num_shares), F)
                item += tl.num_programs(0)
            if F.padded:
                token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
                while token < a.num_tokens:
                    _match_picks(s, a, sequence, token, F)
                    token += tl.num_programs(0)
        signals.post(s, F.DIRECT if F.by_host else F.EVERYONE, sequence, F)


@triton.jit
def saved_choices(s: Launch, a: CombineArgs, sequence: tl.tensor, token: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """For each pick of the combine: which pick of the dispatch it is, or -1; then its weight."""
    start = s.base + signals.slot_offset(s, sequence, F) + signals.pick_rows_offset(s, s.rank, F)
    start += a.round_tokens * F.K * F.record_bytes
    return pointer(start, tl.int32) + 2 * (token * F.K + tl.arange(0, F.KP))


@triton.jit
def _match_picks(s: Launch, a: CombineArgs, sequence: tl.tensor, token: tl.tensor, F: tl.constexpr) -> None:
    """Holds the combine's ids against the dispatch's, and keeps them: they may change before a hook sums the rows."""
    picks = tl.arange(0, F.KP)
    is_pick, saved = picks < F.K, routing.saved_picks(a.sent, token, F) + picks
    ids = tl.load(saved, mask=is_pick, other=-1)
    given = routing.load_given_ids(a.topk_idx, token * F.K + picks, is_pick, F)
    weights = tl.load(pointer(a.topk_weights, tl.int32) + token * F.K + picks, mask=is_pick, other=0)
    if F.by_pick:
        columns = tl.min(tl.where(given[:, None] == ids[None, :], picks[None, :], F.KP), axis=1)
        is_bad = (given != -1) & (columns == F.KP)
        if any_of(is_bad):
            reports.refuse(s, F.NOT_DISPATCHED, token, element(given, tl.min(tl.where(is_bad, picks, F.KP))), F)
        choices = saved_choices(s, a, sequence, token, F)
        tl.store(choices, tl.where(is_bad | (given == -1), -1, columns), mask=is_pick)
        tl.store(choices + 1, weights, mask=is_pick)
    else:
        is_bad = (given != ids) | ((ids >= 0) & (weights != tl.load(saved + F.K, mask=is_pick, other=0)))
        if any_of(is_bad):
            reports.refuse(s, F.WEIGHT_CHANGED, token, tl.min(tl.where(is_bad, picks, F.KP)), F)


@triton.jit
def _entry(a: CombineArgs, index: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return pointer(a.received, tl.int32) + index * F.entry_words


@triton.jit
def _find_entry(a: CombineArgs, low: tl.tensor, high: tl.tensor, token: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The first entry from `low` to `high` whose token is at least `token`. Each look narrows it 32 times."""
    while low < high:
        step = (high - low + 31) // 32
        probes = low + tl.arange(0, 32) * step
        is_below = (probes < high) & (tl.load(_entry(a, probes, F) + F.TOKEN, mask=probes < high, other=0) < token)
        num_below = tl.sum(is_below.to(tl.int32))
        high = tl.minimum(high, low + num_below * step)
        low = tl.where(num_below > 0, low + (num_below - 1) * step + 1, low)
    return low


@triton.jit
def _rows_of(a: CombineArgs, index: tl.tensor, F: tl.constexpr) -> tl.tensor:
    picks = tl.arange(0, F.KP)
    return tl.load(_entry(a, index, F) + F.PICKS + picks, mask=picks < F.K, other=-1).to(tl.int64)


@triton.jit
def _return_share(s: Launch, a: CombineArgs, sequence: tl.tensor, share: tl.tuple, F: tl.constexpr) -> None:
    peer, share_index, num_shares = share
    ends = pointer(a.sent, tl.int32) + F.rank_ends_at + peer
    end = tl.minimum(tl.load(ends), a.num_entries).to(tl.int64)
    begin = tl.maximum(tl.load(ends - 1, mask=peer > 0, other=0), 0).to(tl.int64)
    end = tl.where(is_masked(s, peer, F), begin, end)
    if not F.padded:
        first_token = s.round_index * a.round_tokens
        begin = _find_entry(a, begin, end, first_token, F)
        end = _find_entry(a, begin, end, first_token + a.round_tokens, F)

    # The message is the records from `first` to `last` of the peer's slot, or of this rank's part of it.
    first, last, offset = begin, end, s.rank * s.part_bytes
    is_well = (begin <= end) & (end - begin <= a.round_tokens)
    if F.by_pick:
        first, last = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
        if begin < end:
            first = tl.load(_entry(a, begin, F) + F.RETURN_ROW).to(tl.int64)
            last = tl.load(_entry(a, end - 1, F) + F.RETURN_ROW) + tl.sum((_rows_of(a, end - 1, F) != -1).to(tl.int64))
        offset = signals.pick_rows_offset(s, s.rank, F) + first * F.record_bytes
        is_well &= (first >= 0) & (first <= last) & (last <= a.round_tokens * F.K)
    if not is_well:
        reports.fail(s, F.CORRUPT, peer, 0, F)
    else:
        message, is_direct = signals.outbox(s, peer, sequence, offset, F), share_index >= 0
        if F.by_host:
            is_direct = is_in(s, F.DIRECT, peer, F)
            waiting_index, waiting_records = waiting_rows(s, a, s.base, peer, sequence, F)
            message = tl.where(is_direct, message, waiting_records)
            if ~is_direct & (share_index == num_shares - 1):
                _write_index(s, a, waiting_index, begin, end, F)
        if is_direct & (share_index == num_shares - 1):
            describe(s, a, peer, sequence, end - begin, (offset, last - first), F)
        index, stop = share_of(end - begin, share_index, num_shares)
        while index < stop:
            if not _return_entry(a, begin + index, (message, first, last), F):
                reports.fail(s, F.CORRUPT, peer, 0, F)
            index += 1


@triton.jit
def describe(
    s: Launch, a: CombineArgs, peer: tl.tensor, sequence: tl.tensor, count: tl.tensor, extent: tl.tuple, F: tl.constexpr
) -> None:
    """`extent` is the message's offset in the slot, and its records."""
    one = tl.zeros([1], tl.int64)
    terms = one + count, tl.load(pointer(a.sent, tl.int64)), a.round_tokens
    signals.describe(s, one + peer, sequence, terms, (extent[0], (one + extent[1]) * F.record_bytes), F)


@triton.jit
def waiting_rows(
    s: Launch, a: CombineArgs, base: tl.tensor, peer: tl.tensor, sequence: tl.tensor, F: tl.constexpr
) -> tuple:
    """The index and the records that wait, in the buffer at `base`, for the gateway of `peer`."""
    index = base + signals.slot_offset(s, sequence, F) + s.part_bytes * peer + a.round_tokens * F.record_bytes
    return pointer(index, tl.int32), index + ((4 * a.round_tokens + F.ROW_ALIGNMENT - 1) & -F.ROW_ALIGNMENT)


@triton.jit
def _write_index(
    s: Launch, a: CombineArgs, index: tl.tensor, begin: tl.tensor, end: tl.tensor, F: tl.constexpr
) -> None:
    places = tl.arange(0, F.WIDE).to(tl.int64)
    start = tl.zeros((), tl.int64)
    while start < a.round_tokens:
        tl.store(index + start + places, -1, mask=start + places < a.round_tokens)
        start += F.WIDE
    tl.debug_barrier()  # another thread may have cleared the word that this one fills
    start = begin
    while start < end:
        is_entry = start + places < end
        tokens = (
            tl.load(_entry(a, start + places, F) + F.TOKEN, mask=is_entry, other=0) - s.round_index * a.round_tokens
        )
        is_entry &= (tokens >= 0) & (tokens < a.round_tokens)
        tl.store(index + tokens, (start - begin + places).to(tl.int32), mask=is_entry)
        start += F.WIDE


@triton.jit
def _return_entry(a: CombineArgs, index: tl.tensor, extent: tl.tuple, F: tl.constexpr) -> tl.tensor:
    """Sends back each pick's row, or one row for the token. Returns whether the entry made sense."""
    message, first, last = extent
    picks, noted = tl.arange(0, F.KP), _rows_of(a, index, F)
    rows = tl.where(noted < -1, -2 - noted, noted)
    is_here = (rows >= 0) & (rows < a.num_rows)
    is_well = not any_of(~is_here & (noted != -1))
    sources = tl.where(is_here, a.x + rows * F.token_bytes, 0)
    record = message + (index - first) * F.record_bytes
    if F.by_pick:
        place = tl.load(_entry(a, index, F) + F.RETURN_ROW).to(tl.int64)
        is_well &= (place >= first) & (place + tl.sum(is_here.to(tl.int64)) <= last)
        for k in range(F.K):
            source = element(sources, k)
            if is_well & (source != 0):
                _send_copy(message + (place - first) * F.record_bytes, source, F)
                place += 1
    elif F.by_rank:
        _send_copy(record, a.x + index * F.token_bytes, F)
    else:
        if F.padded:
            weights = tl.load(_entry(a, index, F) + F.PICKS + F.K + picks, mask=picks < F.K, other=0)
        else:  # an unweighted sum counts a repeated pick once, as its one row already stands for both
            weights, sources = tl.full([F.KP], ONE, tl.int32), tl.where(noted >= 0, sources, 0)
        for tile in range(F.num_tiles):
            total = add_rows(tl.zeros([F.tile_groups, F.GROUP], tl.float32), sources, weights, tile, F.K, False, F)
            if F.use_logfmt:
                numerics.store_logfmt(record, tile, numerics.rounded(total, F), F)
            else:
                numerics.store_tile(record, tile, total, True, F)
    if F.has_weights and not F.padded:
        given = pointer(a.row_weights, tl.float32)
        if F.by_rank:
            returned = tl.load(given + index * F.K + picks, mask=picks < F.K)
        else:
            returned = tl.load(given + rows, mask=is_here, other=0.0)
        tl.store(pointer(record + F.extras_offset, tl.float32) + picks, returned, mask=picks < F.K)
    return is_well


@triton.jit
def _send_copy(record: tl.tensor, source: tl.tensor, F: tl.constexpr) -> None:
    if F.use_logfmt:
        for tile in range(F.num_tiles):
            numerics.store_logfmt(record, tile, numerics.load_tile(source, tile, True, F), F)
    else:
        copy_row(record + tl.zeros([1], tl.int64), source, F.token_bytes, F.alignment)
