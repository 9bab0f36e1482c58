"""What a kernel is compiled for, and what it is told at each launch."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from triton import next_power_of_2

from deep_ep_py import layout
from deep_ep_py.kernels.interface import Column, Fault, Report, Wait
from deep_ep_py.layout import Cast, CombineFormat, Control, Counter, DispatchFormat, Entry, Line, Rows

NUM_WARPS = 8
_THREADS = 32 * NUM_WARPS
_MOST_PICK_RANK_PAIRS = 1 << 16
_MOST_LOCAL_EXPERTS = 4095


class Peer(IntEnum):
    """The rows of the table of peers. All but the first two are a `Topology`'s."""

    MAPPED = 0  # the rank's buffer, or 0
    STAGING = 1
    VIA = 2
    HOLDER = 3
    IS_GATHERED = 4
    NEIGHBOUR = 5  # padded with -1


class Launch(NamedTuple):
    rank: int
    base: int  # this rank's buffer
    peers: int  # int64 [len(Peer), R]
    control: int
    report: int
    timeout_ns: int
    lane: int = 0  # the lane's offset
    part_bytes: int = 0
    staging_offset: int = 0  # of the lane's two staging slots, within a peer's staging
    staging_bytes: int = 0  # of each
    ticket: int = 0
    round_index: int = 0
    num_column_shares: int = 1  # programs that divide a token's channels among them


class Words:
    """The layout's constants as plain integers, which is all that a kernel can read from `F`."""

    LINE_BYTES, GROUP = layout.LINE_BYTES, layout.GROUP
    COUNT, ORIGIN, ROUND_TOKENS, FINGERPRINT = map(int, (Line.COUNT, Line.ORIGIN, Line.ROUND_TOKENS, Line.FINGERPRINT))
    NUM_TERMS = len(layout.Fingerprint._fields)
    SENT, FINISHED, TICKETS = map(int, (Counter.SENT, Counter.FINISHED, Counter.TICKETS))
    MEETINGS, FAILED, REFUSED, RESETS = map(int, (Control.MEETINGS, Control.FAILED, Control.REFUSED, Control.RESETS))
    TOKEN, RETURN_ROW, PICKS = map(int, (Entry.TOKEN, Entry.RETURN_ROW, Entry.PICKS))
    MESSAGE_OFFSET, MESSAGE_BYTES = int(Line.MESSAGE_OFFSET), int(Line.MESSAGE_BYTES)
    SENDS, ENTERED, IS_DECIDED = map(int, (Control.SENDS, Control.ENTERED, Control.IS_DECIDED))
    FAULT, REFUSAL, POSITION, HEARTBEAT, IS_EVICTED, COLUMNS = map(int, Report)
    MISSING, WAITED_NS, GONE, EXCUSES, MASKED = map(int, Column)
    NEIGHBOURS, MESSAGES, CREDIT = map(int, Wait)
    MAPPED, STAGING, VIA, HOLDER, IS_GATHERED, NEIGHBOUR = map(int, Peer)
    EVERYONE, DIRECT, GATHERED = range(3)  # a combine by host signals the second, and later the third
    ROW_ALIGNMENT = layout.ROW_ALIGNMENT
    DEADLINE, MISMATCH, CORRUPT, EVICTED = map(int, (Fault.DEADLINE, Fault.MISMATCH, Fault.CORRUPT, Fault.EVICTED))
    TOO_MANY_ROWS, TOO_MANY_TOKENS = int(Fault.TOO_MANY_ROWS), int(Fault.TOO_MANY_TOKENS)
    BAD_ID, NOT_DISPATCHED, WEIGHT_CHANGED = map(int, (Fault.BAD_ID, Fault.NOT_DISPATCHED, Fault.WEIGHT_CHANGED))


@dataclass(frozen=True, kw_only=True)
class Spec(Words):
    """Nothing here depends on the rank, a token count or the buffer's size. Sizes ending in P are powers of two."""

    R: int
    RP: int
    WIDE: int  # a vector this long has an element for every rank and every thread
    has_staging: bool
    can_shrink: bool
    HP: int  # the ranks on the largest host if there are gateways, or else 0
    credits_offset: int
    counters_offset: int
    head_bytes: int

    # The routing
    E: int = 0
    K: int = 0
    KP: int = 0
    LP: int = 0  # above L, so that the last bin can take the picks that do not count
    scan_tokens: int = 0  # tokens whose ids are looked at together
    id_bytes: int = 0
    padded: bool = False
    by_rank: bool = False
    packed: bool = False
    max_tokens_at: int = 0
    rank_ends_at: int = 0
    expert_counts_at: int = 0
    expert_ends_at: int = 0
    matrix_at: int = 0
    headers_at: int = 0
    header_block: int = 0  # holds a header's words
    cursors_at: int = 0
    cursor_words: int = 0
    tokens_at: int = 0
    entry_words: int = 0

    # The message
    fingerprint: int = 0  # its words, as digits of 32 bits
    H: int = 0
    dtype: int = 0  # its index in FLOAT_DTYPES
    has_weights: bool = False
    alignment: int = 0  # of every row that the caller passes or gets
    token_bytes: int = 0
    record_bytes: int = 0
    tile_groups: int = 0  # groups of channels that are worked on together
    num_tiles: int = 0

    # A dispatch
    casts: bool = False
    rounds_scale: bool = False
    packs_scales: bool = False
    transposes_scales: bool = False
    payload_bytes: int = 0
    scale_bytes: int = 0
    scale_alignment: int = 0
    header_bytes: int = 0
    body_at: int = 0
    token_head_bytes: int = 0
    body_bytes: int = 0
    payload_offset: int = 0

    # A combine
    by_pick: bool = False
    by_host: bool = False
    use_logfmt: bool = False
    extras_offset: int = 0
    num_terms: int = 0  # the most rows that come back for one token


def lane_fields(num_ranks: int, has_staging: bool = False, can_shrink: bool = False, largest_host: int = 0) -> dict:
    lane = layout.LaneLayout(num_ranks, 0, 0)
    return {
        "R": num_ranks,
        "RP": next_power_of_2(num_ranks),
        "WIDE": max(_THREADS, next_power_of_2(num_ranks)),
        "has_staging": has_staging,
        "can_shrink": can_shrink,
        "HP": largest_host and next_power_of_2(largest_host),
        "credits_offset": lane.credits_offset,
        "counters_offset": lane.counters_offset,
        "head_bytes": lane.head_bytes,
    }


def route_fields(route: layout.RouteFormat) -> dict:
    most_local, picks = layout.ceil_div(route.num_experts, route.num_ranks), next_power_of_2(route.num_topk)
    pairs = picks * max(picks, next_power_of_2(route.num_ranks))
    if pairs > _MOST_PICK_RANK_PAIRS or most_local > _MOST_LOCAL_EXPERTS:
        raise ValueError(
            f"The call has {route.num_topk} picks, {route.num_ranks} ranks and {most_local} experts on a rank, but the "
            f"Triton kernels take at most {_MOST_LOCAL_EXPERTS} experts on a rank, and picks times the larger of picks "
            f"and ranks up to {_MOST_PICK_RANK_PAIRS}."
        )
    return {
        **{name: value for name, value in route._asdict().items() if name.endswith(("_at", "_words"))},
        "E": route.num_experts,
        "K": route.num_topk,
        "KP": picks,
        "LP": max(32, next_power_of_2(most_local + 1)),
        "scan_tokens": max(1, min(_THREADS, 16 * _THREADS // pairs)),
        "cursor_words": most_local + 1,
        "header_block": next_power_of_2(1 + route.num_ranks + most_local),
        "padded": route.rows == Rows.PADDED,
        "by_rank": route.rows == Rows.BY_RANK,
        "packed": route.rows == Rows.PACKED,
    }


def message_fields(message: DispatchFormat | CombineFormat) -> dict:
    kind, route = message.fingerprint, message.route
    is_dispatch = isinstance(message, DispatchFormat)
    groups = layout.ceil_div(kind.hidden, layout.GROUP)
    # A thread quantises 32 channels at a time, which is a usual row in one go. It sums 8, from several rows at once.
    tile_groups = min(max(4, next_power_of_2(groups)), (32 if is_dispatch else 8) * _THREADS // layout.GROUP)
    fields = route_fields(route) | {
        "fingerprint": sum(word << 32 * index for index, word in enumerate(kind)),
        "H": kind.hidden,
        "dtype": kind.dtype,
        "has_weights": bool(kind.has_weights),
        "token_bytes": message.token_bytes,
        "record_bytes": message.record_bytes,
        "tile_groups": tile_groups,
        "num_tiles": layout.ceil_div(groups, tile_groups),
    }
    if isinstance(message, CombineFormat):
        return fields | {
            "by_pick": bool(message.by_pick),
            "by_host": bool(message.by_host),
            "use_logfmt": bool(kind.use_logfmt),
            "extras_offset": message.extras_offset,
            "num_terms": route.num_topk if message.by_pick else min(route.num_topk, route.num_ranks),
        }
    return fields | {
        "casts": kind.cast != Cast.NONE,
        "rounds_scale": kind.cast in (Cast.FP8_ROUND_SCALE, Cast.FP8_UE8M0),
        "packs_scales": kind.cast == Cast.FP8_UE8M0,
        "payload_bytes": message.payload_bytes,
        "scale_bytes": kind.scale_bytes,
        "header_bytes": message.header_bytes,
        "body_at": message.body_at,
        "token_head_bytes": message.head_bytes,
        "body_bytes": message.body_bytes,
        "payload_offset": message.payload_offset,
    }
