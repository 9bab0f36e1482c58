"""The receive kernel of a dispatch: count and unpack. What is read from a message is checked before it is an index."""

import triton
import triton.language as tl

from deep_ep_py.kernels.interface import DispatchArgs
from deep_ep_py.kernels.triton import reports, routing, signals
from deep_ep_py.kernels.triton.dispatch_send import body_of, head_of, header_offset
from deep_ep_py.kernels.triton.numerics import as_float
from deep_ep_py.kernels.triton.peers import holders_buffer, is_masked
from deep_ep_py.kernels.triton.primitives import any_of, element, flag, pointer, share_of
from deep_ep_py.kernels.triton.rows import copy_row
from deep_ep_py.kernels.triton.spec import Launch


@triton.jit
def dispatch_peek(s: Launch, a: DispatchArgs, F: tl.constexpr) -> None:
    """One program, which fills the route's counts."""
    sequence, is_ready = signals.await_messages(s, F.MESSAGES, a.wait_stats, F)
    if is_ready:
        first_header = s.base + signals.slot_offset(s, sequence, F) + header_offset(a, F)
        _keep_headers(s, a, first_header, F)
        _read_headers(s, a, first_header, False, F)
    if reports.has_failed(s, F):
        _clear_counts(s, a, F)


@triton.jit
def dispatch_receive(s: Launch, a: DispatchArgs, F: tl.constexpr) -> None:
    """Each source's records are divided among as many programs as there are for each rank."""
    if routing.is_round_needed(s, a, F):
        sequence, is_ready = signals.await_messages(s, F.MESSAGES, a.wait_stats, F)
        first_header = s.base + signals.slot_offset(s, sequence, F) + header_offset(a, F)
        is_ready &= a.only_counts == 0
        if F.HP > 0:  # noqa: SIM102
            if is_ready:
                is_ready = signals.await_holders(s, sequence, a.wait_stats, F)
        if is_ready:
            if s.round_index == 0:
                cursors, is_ready = _read_headers(s, a, first_header, True, F)
            else:
                cursors = tl.load(_cursors_in_route(a, s.round_index, F), mask=_is_cursor(F), other=0)
            num_shares, item = tl.maximum(tl.num_programs(0) // F.R, 1), tl.program_id(0)
            while is_ready & (item < F.R * num_shares):
                _unpack_share(s, a, sequence, (item % F.R, item // F.R, num_shares), cursors, F)
                item += tl.num_programs(0)
        if signals.is_last_program(s, F):
            if reports.has_failed(s, F):
                _clear_counts(s, a, F)
            else:
                signals.give_credit(s, sequence, F)


@triton.jit
def _is_cursor(F: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, F.RP) < F.R)[:, None] & (tl.arange(0, F.LP) < F.cursor_words)[None, :]


@triton.jit
def _cursors_in_route(a: DispatchArgs, round_index: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """[R, LP]. A round reads one copy while it writes the other."""
    rows = (round_index & 1) * F.R + tl.arange(0, F.RP)
    return pointer(a.sent, tl.int32) + F.cursors_at + rows[:, None] * F.cursor_words + tl.arange(0, F.LP)[None, :]


@triton.jit
def _read_headers(s: Launch, a: DispatchArgs, first_header: tl.tensor, UNPACKS: tl.constexpr, F: tl.constexpr) -> tuple:
    """Returns each source's first row for each expert, followed by its first entry; and whether all is well."""
    ranks, experts = tl.arange(0, F.RP), tl.arange(0, F.LP)
    is_rank, is_expert = ranks < F.R, experts < routing.num_experts_of(s.rank, F)
    if F.padded:
        headers = pointer(first_header + ranks.to(tl.int64) * s.part_bytes, tl.int32)
        is_read = is_rank & ~is_masked(s, ranks, F)
    else:
        headers, is_read = _kept_header(a.sent, ranks, F), is_rank
    sent = tl.load(headers, mask=is_read, other=0)
    entries = tl.load(headers + 1 + s.rank, mask=is_read, other=0)
    counts = tl.load(headers[:, None] + 1 + F.R + experts[None, :], mask=is_read[:, None] & is_expert[None, :], other=0)

    most = a.round_tokens if F.padded else 0x7FFFFFFF // F.R
    is_bad = (entries < 0) | (entries > sent) | (sent > most)
    is_bad |= tl.max(((counts < 0) | (counts > sent[:, None])).to(tl.int32), axis=1) > 0
    totals, before = tl.sum(counts, axis=0), tl.cumsum(counts, 0) - counts
    if F.padded:
        room = tl.where(is_expert, F.R * a.round_tokens, 0).to(tl.int64)
    else:
        room = (totals.to(tl.int64) + a.alignment - 1) // a.alignment * a.alignment
    starts, rank_ends = tl.cumsum(room, 0) - room, tl.cumsum(entries, 0)
    needed = tl.sum(entries).to(tl.int64) if F.by_rank else tl.sum(room)

    is_well = not any_of(is_bad)
    if not is_well:
        reports.fail(s, F.CORRUPT, tl.min(tl.where(is_bad, ranks, F.R)), 0, F)
    if (a.token_bound > 0) & (tl.max(sent) > a.token_bound):
        reports.fail(s, F.TOO_MANY_TOKENS, tl.max(sent), a.token_bound, F)
    if UNPACKS:
        if needed > a.num_rows:
            reports.fail(s, F.TOO_MANY_ROWS, needed, a.num_rows, F)
        elif tl.sum(entries) > a.num_entries:
            reports.fail(s, F.TOO_MANY_ROWS, tl.sum(entries), a.num_entries, F)
        is_well &= (needed <= a.num_rows) & (tl.sum(entries) <= a.num_entries)
        if F.packed:
            _zero_gaps(s, a, starts + totals, tl.where(is_well & (a.zero_padding != 0), starts + room, 0), F)

    if is_well & (tl.program_id(0) == 0):
        route = pointer(a.sent, tl.int32)
        tl.store(route + F.max_tokens_at, tl.max(sent))
        tl.store(route + F.rank_ends_at + ranks, rank_ends, mask=is_rank)
        tl.store(route + F.expert_counts_at + experts, totals, mask=is_expert)
        ends = starts + (room if F.by_rank else totals)
        tl.store(route + F.expert_ends_at + experts, ends.to(tl.int32), mask=is_expert)
        if F.padded:
            ranges = pointer(a.layout_range, tl.int64) + experts[None, :] * F.R + ranks[:, None]
            tl.store(ranges, (before.to(tl.int64) << 32) | counts, mask=is_rank[:, None] & is_expert[None, :])
        if UNPACKS & (a.expert_stats != 0):
            tl.atomic_add(pointer(a.expert_stats, tl.int32) + experts, totals, mask=is_expert, sem="relaxed")
    cursors = starts.to(tl.int32)[None, :] + before
    return tl.where(experts[None, :] == F.cursor_words - 1, (rank_ends - entries)[:, None], cursors), is_well


@triton.jit
def _kept_header(sent: tl.tensor, source: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return pointer(sent, tl.int32) + F.headers_at + source * (F.R + F.cursor_words)


@triton.jit
def _keep_headers(s: Launch, a: DispatchArgs, first_header: tl.tensor, F: tl.constexpr) -> None:
    """They fix every row's place. A rank that is masked later keeps its rows, also when the routing is repeated."""
    index = tl.arange(0, F.header_block)
    is_word, sums = index < F.R + F.cursor_words, tl.zeros(index.shape, tl.int32)
    for source in range(F.R):
        is_lost = flag(is_masked(s, source + tl.zeros((), tl.int32), F))
        words = tl.load(
            pointer(first_header + s.part_bytes * source, tl.int32) + index, mask=is_word & ~is_lost, other=0
        )
        if F.can_shrink:
            words += tl.load(
                _kept_header(a.origin, source, F) + index, mask=is_word & is_lost & flag(a.origin != 0), other=0
            )
        tl.store(_kept_header(a.sent, source, F) + index, words, mask=is_word)
        sums += words
        matrix = pointer(a.sent, tl.int32) + F.matrix_at + source * F.R
        tl.store(matrix + index - 1, sums, mask=(index > 0) & (index <= F.R))
    tl.debug_barrier()


@triton.jit
def _clear_counts(s: Launch, a: DispatchArgs, F: tl.constexpr) -> None:
    """After a failure the results are empty, so that the kernels queued behind this one read nothing wild."""
    index = tl.arange(0, 1024)
    for start in range(F.max_tokens_at, F.cursors_at, 1024):
        tl.store(pointer(a.sent, tl.int32) + start + index, 0, mask=start + index < F.cursors_at)
    if F.padded:
        for start in range(0, F.R * F.LP, 1024):
            is_range = start + index < F.R * routing.num_experts_of(s.rank, F)
            tl.store(pointer(a.layout_range, tl.int64) + start + index, 0, mask=is_range)


@triton.jit
def _zero_gaps(s: Launch, a: DispatchArgs, begins: tl.tensor, ends: tl.tensor, F: tl.constexpr) -> None:
    expert, nothing = tl.program_id(0), tl.zeros((), tl.int64)
    while (a.zero_padding != 0) & (expert < routing.num_experts_of(s.rank, F)):
        row, end = element(begins, expert), element(ends, expert)
        while row < end:
            _write_rows(a, row + tl.zeros([1], tl.int64), nothing, nothing, F)
            row += 1
        expert += tl.num_programs(0)


@triton.jit
def _unpack_share(
    s: Launch, a: DispatchArgs, sequence: tl.tensor, share: tl.tuple, cursors: tl.tensor, F: tl.constexpr
) -> None:
    source, share_index, num_shares = share
    is_source, is_entry = (tl.arange(0, F.RP) == source)[:, None], tl.arange(0, F.LP) == F.cursor_words - 1
    cursor = tl.sum(tl.where(is_source, cursors, 0), axis=0)
    first_entry, count = element(cursor, F.cursor_words - 1), signals.count_from(s, source, sequence, F)
    if (count < 0) | (count > a.round_tokens) | (count > a.num_entries - first_entry):
        reports.fail(s, F.CORRUPT, source, 0, F)
    else:
        offset = signals.slot_offset(s, sequence, F) + s.part_bytes * source + header_offset(a, F)
        headers = s.base + offset, holders_buffer(s, source, F) + offset
        index, stop = share_of(count, share_index, num_shares)
        if not F.by_rank:
            cursor += _count_records(s, headers[0], index, F)
        while index < stop:
            cursor += _unpack_record(
                s, a, source, (head_of(headers[0], index, F), headers[1]), first_entry + index, cursor, F
            )
            index += 1
        if not F.padded:
            cursor = tl.where(is_entry, first_entry + count.to(tl.int32), cursor)
            mask = _is_cursor(F) & is_source & flag(share_index == num_shares - 1)
            tl.store(_cursors_in_route(a, s.round_index + 1, F), cursor[None, :], mask=mask)


@triton.jit
def _count_records(s: Launch, header: tl.tensor, count: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The rows that a source's first `count` records give each expert."""
    totals, start, picks = tl.zeros([F.LP], tl.int32), tl.zeros((), tl.int64), tl.arange(0, F.KP)[None, :]
    while start < count:
        index = start + tl.arange(0, F.scan_tokens)[:, None]
        heads = head_of(header, index, F)
        ids = tl.load(heads + F.PICKS + picks, mask=(index < count) & (picks < F.K), other=-1)
        totals += routing.count_experts(ids, routing.num_experts_of(s.rank, F), F)
        start += F.scan_tokens
    return totals


@triton.jit
def _unpack_record(
    s: Launch,
    a: DispatchArgs,
    source: tl.tensor,
    record: tl.tuple,
    index: tl.tensor,
    cursor: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """Writes entry `index` and its rows. Returns the rows that each expert got.

    `record` is the head, and the header of the message that holds its body.
    """
    picks = tl.arange(0, F.KP)
    is_pick = picks < F.K
    head, entry = record[0], pointer(a.received, tl.int32) + index * F.entry_words
    token, ids = tl.load(head + F.TOKEN), tl.load(head + F.PICKS + picks, mask=is_pick, other=-1)
    tl.store(entry + F.TOKEN, token)
    tl.store(entry + F.RETURN_ROW, tl.load(head + F.RETURN_ROW))
    rows = tl.zeros([F.KP], tl.int64) + (index if F.by_rank else routing.look_up(cursor, ids))
    is_here = (ids >= 0) & (ids < routing.num_experts_of(s.rank, F)) & (rows >= 0) & (rows < a.num_rows)
    place = tl.load(head + F.body_at)
    has_body = (place >= 0) & (place < a.round_tokens)
    body = body_of(record[1], tl.where(has_body, place, 0), F)
    if any_of(~is_here & (ids != -1)) | ~has_body:
        reports.fail(s, F.CORRUPT, source, 0, F)
    ids = tl.where(is_here, ids, -1)
    is_first = is_here & (routing.earlier_equal(ids) == 0)
    noted = rows if F.by_rank else tl.where(is_first, rows, -2 - rows)
    tl.store(entry + F.PICKS + picks, tl.where(is_here, noted, -1).to(tl.int32), mask=is_pick)

    if F.has_weights:
        weights = tl.load(head + F.PICKS + F.K + picks, mask=is_pick, other=0)
        tl.store(entry + F.PICKS + F.K + picks, weights, mask=is_pick)
        if F.by_rank:
            outputs = pointer(a.recv_topk_weights, tl.int32) + index * F.K + picks
            tl.store(outputs, tl.where(is_here, weights, 0), mask=is_pick)
        elif F.packed:
            sums = as_float(weights)
            for k in range(1, F.K):  # the weights of repeated picks add up in order
                is_repeated = (ids == element(ids, k)) & (picks < k)
                sums = tl.where(is_repeated, sums + as_float(element(weights, k)), sums)
            tl.store(pointer(a.recv_topk_weights, tl.float32) + rows, sums, mask=is_first)
    if F.by_rank:
        tl.store(pointer(a.recv_topk_idx, tl.int64) + index * F.K + picks, ids.to(tl.int64), mask=is_pick)
        _write_rows(a, index + tl.zeros([1], tl.int64), body + F.payload_offset, body, F)
    else:
        if F.padded:
            tl.store(pointer(a.src_info, tl.int32) + rows, token, mask=is_first)
        _write_rows(a, tl.where(is_first, rows, -1), body + F.payload_offset, body, F)
    return routing.tally(tl.where(is_first, ids, -1), F.LP)


@triton.jit
def _write_rows(a: DispatchArgs, rows: tl.tensor, payload: tl.tensor, scales: tl.tensor, F: tl.constexpr) -> None:
    """Copies a payload and its scales to each of `rows` that is not -1."""
    copy_row(tl.where(rows >= 0, a.recv_x + rows * F.payload_bytes, 0), payload, F.payload_bytes, F.alignment)
    if F.transposes_scales:
        offsets = 4 * rows
        if F.padded:
            offsets += rows // a.scale_stride * a.scale_stride * (F.scale_bytes - 4)
        copy_row(tl.where(rows >= 0, a.recv_scales + offsets, 0), scales, F.scale_bytes, 4, a.scale_stride)
    elif F.scale_bytes > 0:
        copy_row(tl.where(rows >= 0, a.recv_scales + rows * F.scale_bytes, 0), scales, F.scale_bytes, F.scale_alignment)
