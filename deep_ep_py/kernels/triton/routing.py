"""From ids to ranks, counts and row numbers."""

import triton
import triton.language as tl

from deep_ep_py.kernels.interface import CountArgs
from deep_ep_py.kernels.triton.peers import via
from deep_ep_py.kernels.triton.primitives import pointer
from deep_ep_py.kernels.triton.spec import Launch


@triton.jit
def first_expert(rank: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return (rank * (F.E // F.R) + tl.minimum(rank, F.E % F.R)).to(tl.int32)


@triton.jit
def num_experts_of(rank: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return first_expert(rank + 1, F) - first_expert(rank, F)


@triton.jit
def owner_of(ids: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The rank of each expert, or -1."""
    each: tl.constexpr = F.E // F.R
    extra: tl.constexpr = F.E % F.R
    owner = ids // (each + 1)
    if each > 0:
        owner = tl.where(ids < extra * (each + 1), owner, (ids - extra) // each)
    return tl.where(ids >= 0, owner, -1)


@triton.jit
def load_given_ids(address: tl.tensor, index: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.id_bytes == 8:
        ids = tl.load(pointer(address, tl.int64) + index, mask=mask, other=-1)
    else:
        ids = tl.load(pointer(address, tl.int32) + index, mask=mask, other=-1).to(tl.int64)
    return ids


@triton.jit
def valid_ids(ids: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return tl.where((ids >= 0) & (ids < F.E), ids, -1).to(tl.int32)


@triton.jit
def saved_picks(sent: tl.tensor, token: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """A token's ids in its route. Its weights follow them."""
    return pointer(sent, tl.int32) + F.tokens_at + token.to(tl.int64) * (2 * F.K)


@triton.jit
def _load_tile(address: tl.tensor, start: tl.tensor, end: tl.tensor, SAVED: tl.constexpr, F: tl.constexpr) -> tuple:
    """The ids of the next tokens, from a route or from the caller."""
    tokens, picks = start + tl.arange(0, F.scan_tokens), tl.arange(0, F.KP)[None, :]
    mask = (tokens < end)[:, None] & (picks < F.K)
    if SAVED:
        ids = tl.load(saved_picks(address, tokens, F)[:, None] + picks, mask=mask, other=-1)
    else:
        ids = load_given_ids(address, tokens[:, None] * F.K + picks, mask, F)
    return tokens, valid_ids(ids, F)


@triton.jit
def _picks_per_rank(owners: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return tl.sum((owners[:, :, None] == tl.arange(0, F.RP)[None, None, :]).to(tl.int32), axis=1)


@triton.jit
def scan_round(
    s: Launch, address: tl.tensor, span: tl.tuple, SAVED: tl.constexpr, VIA: tl.constexpr, F: tl.constexpr
) -> tuple:
    """Looks through a round's ids, where `span` is (the round's first token, this program's first, the round's end).

    Returns, for each rank: the next record and the next return row, as of this program's first token; and the round's
    records. Return rows go by rank, and within a rank by token and pick. With `VIA`, a gateway stands for its host.
    """
    start, here, end = span
    records_before = tl.zeros([F.scan_tokens, F.RP], tl.int32)
    picks_before, records, picks = records_before, records_before, records_before
    while start < end:
        tokens, ids = _load_tile(address, start, end, SAVED, F)
        owners = via(s, owner_of(ids, F), F) if VIA else owner_of(ids, F)
        counts, is_before = _picks_per_rank(owners, F), (tokens < here)[:, None]
        records += (counts > 0).to(tl.int32)
        records_before += ((counts > 0) & is_before).to(tl.int32)
        picks += counts
        picks_before += tl.where(is_before, counts, 0)
        start += F.scan_tokens
    totals = tl.sum(picks, axis=0)
    next_rows = tl.sum(picks_before, axis=0)
    if not F.can_shrink:  # or else each rank has rows of its own
        next_rows += tl.cumsum(totals, 0) - totals
    return tl.sum(records_before, axis=0), next_rows, tl.sum(records, axis=0)


@triton.jit
def earlier_equal(values: tl.tensor) -> tl.tensor:
    """For each of a token's picks, how many before it have the same value."""
    picks = tl.arange(0, values.shape[0])
    return tl.sum(((values[:, None] == values[None, :]) & (picks[None, :] < picks[:, None])).to(tl.int32), axis=1)


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`table[index]`, with 0 for an index of -1."""
    return tl.sum(tl.where(index[:, None] == tl.arange(0, table.shape[0])[None, :], table[None, :], 0), axis=1)


@triton.jit
def tally(index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.sum((index[:, None] == tl.arange(0, size)[None, :]).to(tl.int32), axis=0)


@triton.jit
def count_experts(local_ids: tl.tensor, num_local: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """How many of a tile of tokens pick each local expert. A token that picks one twice counts once."""
    picks = tl.arange(0, F.KP)
    is_same = (local_ids[:, :, None] == local_ids[:, None, :]) & (picks[None, None, :] < picks[None, :, None])
    counts = (tl.max(is_same.to(tl.int32), axis=2) == 0) & (local_ids >= 0) & (local_ids < num_local)
    bins = tl.reshape(tl.where(counts, local_ids, F.LP - 1), [F.scan_tokens * F.KP])
    return tl.where(tl.arange(0, F.LP) < num_local, tl.histogram(bins, F.LP), 0).to(tl.int32)


@triton.jit
def count_for(
    peer: tl.tensor, topk_idx: tl.tensor, num_tokens: tl.tensor, in_rank: tl.tensor, F: tl.constexpr
) -> tuple:
    """The tokens for each rank, and for each of `peer`'s experts. Fills `peer`'s column of `in_rank`, if given."""
    per_rank, per_expert = tl.zeros([F.scan_tokens, F.RP], tl.int32), tl.zeros([F.LP], tl.int32)
    start = tl.zeros((), tl.int64)
    while start < num_tokens:
        tokens, ids = _load_tile(topk_idx, start, num_tokens, False, F)
        per_rank += (_picks_per_rank(owner_of(ids, F), F) > 0).to(tl.int32)
        per_expert += count_experts(ids - first_expert(peer, F), num_experts_of(peer, F), F)
        if in_rank != 0:
            is_sent = tl.max((owner_of(ids, F) == peer).to(tl.int32), axis=1).to(tl.int8)
            tl.store(pointer(in_rank, tl.int8) + tokens * F.R + peer, is_sent, mask=tokens < num_tokens)
        start += F.scan_tokens
    return tl.sum(per_rank, axis=0), per_expert


@triton.jit
def count_routing(s: Launch, a: CountArgs, F: tl.constexpr) -> None:
    """Program r counts for rank r. A bad id counts for nothing, and is left for the dispatch to report."""
    peer, ranks, experts = tl.program_id(0), tl.arange(0, F.RP), tl.arange(0, F.LP)
    per_rank, per_expert = count_for(peer, a.topk_idx, a.num_tokens, a.in_rank, F)
    tl.store(pointer(a.per_rank, tl.int32) + ranks, per_rank, mask=ranks == peer)
    counts = pointer(a.per_expert, tl.int32) + first_expert(peer, F)
    tl.store(counts + experts, per_expert, mask=experts < num_experts_of(peer, F))


@triton.jit
def round_range(s: Launch, a: tl.tuple) -> tuple:
    """This rank's tokens in this round."""
    begin = tl.minimum(s.round_index * a.round_tokens, a.num_tokens)
    return begin, tl.minimum(begin + a.round_tokens, a.num_tokens)


@triton.jit
def is_round_needed(s: Launch, a: tl.tuple, F: tl.constexpr) -> tl.tensor:
    """A host that did not wait for the counts launches rounds up to a bound. All ranks skip the same ones."""
    most = tl.load(pointer(a.sent, tl.int32) + F.max_tokens_at, mask=s.round_index > 0, other=1)
    return s.round_index * a.round_tokens < most
