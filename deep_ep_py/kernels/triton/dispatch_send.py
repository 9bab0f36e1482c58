"""The send kernel of a dispatch: plan and pack."""

import triton
import triton.language as tl

from deep_ep_py.kernels.interface import DispatchArgs
from deep_ep_py.kernels.triton import numerics, reports, routing, signals
from deep_ep_py.kernels.triton.peers import via
from deep_ep_py.kernels.triton.primitives import any_of, element, pointer, share_of
from deep_ep_py.kernels.triton.rows import copy_row, scatter
from deep_ep_py.kernels.triton.spec import Launch


@triton.jit
def dispatch_send(s: Launch, a: DispatchArgs, F: tl.constexpr) -> None:
    """Each program packs a run of tokens. The last ones, which have the fewest, also write the headers and lines."""
    if routing.is_round_needed(s, a, F):
        program, num_programs, ranks = tl.program_id(0), tl.num_programs(0), tl.arange(0, F.RP)
        begin, end = routing.round_range(s, a)
        end = tl.where(a.only_counts != 0, begin, end)
        token, stop = share_of(end - begin, program, num_programs)
        token, stop = begin + token, begin + stop
        next_heads, next_rows, counts = routing.scan_round(s, a.topk_idx, (begin, token, end), False, False, F)
        next_bodies, num_bodies = next_heads, counts
        if F.HP > 0:
            next_bodies, _, num_bodies = routing.scan_round(s, a.topk_idx, (begin, token, end), False, True, F)
        sequence, has_credit = signals.await_credit(s, F)
        if has_credit:
            heads_bytes = counts.to(tl.int64) * F.token_head_bytes
            offsets = s.rank * s.part_bytes + header_offset(a, F) - heads_bytes
            headers = signals.outbox(s, ranks, sequence, offsets, F) + heads_bytes
            if program == num_programs - 1:
                origin = tl.load(pointer(a.origin, tl.int64), mask=a.origin != 0, other=-1 - a.layer)
                extent = offsets, heads_bytes + F.header_bytes + num_bodies.to(tl.int64) * F.body_bytes
                signals.describe(s, ranks, sequence, (counts, origin, a.round_tokens), extent, F)
                tl.store(pointer(a.sent, tl.int64), sequence, mask=s.round_index == 0)
            peer = (2 * num_programs - 2 - program) % num_programs
            while (peer < F.R) & (s.round_index == 0):
                _write_header(a, peer, element(headers, peer), F)
                peer += num_programs

            while token < stop:
                owners = _pack_token(s, a, token, headers, (next_heads, next_bodies, next_rows), F)
                picks_per_rank = routing.tally(owners, F.RP)
                next_heads += (picks_per_rank > 0).to(tl.int32)
                next_bodies += (routing.tally(via(s, owners, F), F.RP) > 0).to(tl.int32)
                next_rows += picks_per_rank
                token += 1
        signals.post(s, F.EVERYONE, sequence, F)


@triton.jit
def header_offset(a: DispatchArgs, F: tl.constexpr) -> tl.tensor:
    return (a.round_tokens * F.token_head_bytes + F.LINE_BYTES - 1) & -F.LINE_BYTES


@triton.jit
def head_of(header: tl.tensor, index: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return pointer(header - (index.to(tl.int64) + 1) * F.token_head_bytes, tl.int32)


@triton.jit
def body_of(header: tl.tensor, index: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return header + F.header_bytes + index.to(tl.int64) * F.body_bytes


@triton.jit
def _write_header(a: DispatchArgs, peer: tl.tensor, address: tl.tensor, F: tl.constexpr) -> None:
    per_rank, per_expert = routing.count_for(peer, a.topk_idx, a.num_tokens, tl.zeros((), tl.int64), F)
    header, ranks, experts = pointer(address, tl.int32), tl.arange(0, F.RP), tl.arange(0, F.LP)
    agreed = tl.load(pointer(a.agreed, tl.int32) + F.max_tokens_at, mask=a.agreed != 0, other=0)
    tl.store(header, tl.maximum(tl.cast(a.num_tokens, tl.int32), agreed))
    tl.store(header + 1 + ranks, per_rank, mask=ranks < F.R)
    tl.store(header + 1 + F.R + experts, per_expert, mask=experts < routing.num_experts_of(peer, F))


@triton.jit
def _pack_token(
    s: Launch, a: DispatchArgs, token: tl.tensor, headers: tl.tensor, places: tl.tuple, F: tl.constexpr
) -> tl.tensor:
    """`places` is each rank's next (head, body, return row). Returns the rank of each pick."""
    next_heads, next_bodies, next_rows = places
    picks = tl.arange(0, F.KP)
    is_pick = picks < F.K
    given = routing.load_given_ids(a.topk_idx, token * F.K + picks, is_pick, F)
    ids = routing.valid_ids(given, F)
    if any_of(given != ids):
        reports.refuse(s, F.BAD_ID, token, element(given, tl.min(tl.where(given != ids, picks, F.KP))), F)
    saved = routing.saved_picks(a.sent, token, F) + picks
    tl.store(saved, ids, mask=is_pick)

    # The first pick on each rank stands for that rank.
    owners = routing.owner_of(ids, F)
    is_first = (owners >= 0) & (routing.earlier_equal(owners) == 0)
    heads = head_of(routing.look_up(headers, owners), routing.look_up(next_heads, owners), F)
    takers = via(s, owners, F)
    bodies = routing.look_up(next_bodies, takers)
    tl.store(heads + F.body_at, bodies, mask=is_first)
    tl.store(heads + F.TOKEN, token.to(tl.int32), mask=is_first)
    tl.store(heads + F.RETURN_ROW, routing.look_up(next_rows, owners), mask=is_first)
    fields, mask = heads[:, None] + F.PICKS + picks[None, :], is_first[:, None] & is_pick[None, :]
    local_ids = ids[None, :] - routing.first_expert(owners, F)[:, None]
    tl.store(fields, tl.where(owners[None, :] == owners[:, None], local_ids, -1), mask=mask)
    if F.has_weights:
        weights = tl.load(pointer(a.topk_weights, tl.int32) + token * F.K + picks, mask=is_pick)
        tl.store(saved + F.K, weights, mask=is_pick)
        tl.store(fields + F.K, weights[None, :], mask=mask)

    row = a.x + token * F.token_bytes
    is_sent = (takers >= 0) & (routing.earlier_equal(takers) == 0)
    scales = tl.where(is_sent, body_of(routing.look_up(headers, takers), bodies, F), 0)
    payloads = tl.where(is_sent, scales + F.payload_offset, 0)
    if F.casts:
        _quantize_row(payloads, scales, row, F)
    else:
        copy_row(payloads, row, F.payload_bytes, F.alignment)
        if F.scale_bytes > 0:
            copy_row(scales, a.scales + token * F.scale_bytes, F.scale_bytes, F.scale_alignment)
    return owners


@triton.jit
def _quantize_row(payloads: tl.tensor, scales: tl.tensor, row: tl.tensor, F: tl.constexpr) -> None:
    for tile in range(F.num_tiles):
        codes, scale_bits = numerics.quantize(numerics.load_tile(row, tile, True, F), F)
        channels, groups = numerics.channels_of(tile, F), numerics.groups_of(tile, F)
        scatter(payloads, channels, codes, channels < F.H, 16)
        if F.packs_scales:
            exponents = tl.where(groups * F.GROUP < F.H, scale_bits >> 23, 0).to(tl.int8)
            scatter(scales, groups, exponents, groups < F.scale_bytes, 16)
        else:
            scatter(scales, groups, scale_bits, groups < F.scale_bytes // 4, 16)
