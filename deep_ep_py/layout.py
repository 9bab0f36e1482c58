"""Every offset and size: of the buffer, of the messages in it, and of the tables that a handle keeps.

R ranks, E experts, L experts on this rank, K picks per token, H hidden size, C tokens in a round.

    buffer   | low-latency lane | high-throughput lane | control |
    lane     | recv-count lines [2, R] | credit lines [R] | counters | slot 0 | slot 1 |
    slot     | part 0 | ... | part R-1 |     a dispatch, or a combine by rank: one part per sender
             | C * K rows | picks [C, K] |   a combine by pick: rows where the token's rank assigned them.
                                             With `enable_shrink` each part is laid out like this.
    part     | ... | head 1 | head 0 | header | body 0 | body 1 | ...       a dispatch grows both ways
             | C records | index [C] | C records |    a combine through gateways: what arrives, then what waits for one
    head     | token, return row, ids [K], weights [K], number of its body |
    body     | scales | payload |
    control  | counters | barrier lines [R] | mask [R] | bytes sent [R] |

Lines and counters are int64 words; headers, heads and routes are int32 words. All zeros is the clean state.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

BASE_ALIGNMENT = 2 << 20
PAGE_BYTES = 4096
LINE_BYTES = 128
ROW_ALIGNMENT = 64  # a cache line, so two records never share one
STATUS_BYTES = PAGE_BYTES  # the host page on which a rank says how it is doing
GROUP = 128  # channels that share one FP8 scale, or one LogFMT range
DEFAULT_TOPK = 16  # what a size hint allows for when it is not told

MAX_RANKS = 1024
MAX_TOPK = 1024
MAX_EXPERTS = 1 << 16
MAX_HIDDEN = 1 << 22
MAX_ROWS = (1 << 31) - 2  # row numbers are int32
MAX_BUFFER_BYTES = 1 << 40

# A dtype travels as its index here. The first three are those that the kernels compute with.
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
DTYPES = (
    *FLOAT_DTYPES,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e8m0fnu,
    torch.float4_e2m1fn_x2,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float64,
)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def align(value: int, alignment: int) -> int:
    return value + -value % alignment


def experts_of(rank: int, num_ranks: int, num_experts: int) -> range:
    """The experts on `rank`. The first `E % R` ranks hold one more: 5 on 2 gives 0-2 and 3-4."""
    each, extra = divmod(num_experts, num_ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


class Line(IntEnum):
    """The words of a recv-count line. A sender releases SEQUENCE last."""

    SEQUENCE = 0
    COUNT = 1  # records in the message
    ORIGIN = 2  # the sequence number of the dispatch whose handle this call uses; -1 - a placement's layer; or 0
    ROUND_TOKENS = 3
    FINGERPRINT = 4  # the first word of a `Fingerprint`
    MESSAGE_OFFSET = 13  # in the slot
    MESSAGE_BYTES = 14


class Counter(IntEnum):
    """The words of a lane's counter line, which only its own rank touches."""

    SENT = 0  # the last sequence number sent
    FINISHED = 1  # programs of the running GPU kernel that are done
    TICKETS = 2  # four words in which sends leave their sequence numbers for their receives


class Control(IntEnum):
    """The words of the control region's first line. One barrier line per peer follows it."""

    MEETINGS = 0
    FAILED = 1  # a GPU kernel failed, so later ones do nothing
    REFUSED = 2  # a program of the running GPU kernel has reported a bad argument
    RESETS = 3  # a mask reset moves it to the next multiple of GENERATION
    SENDS = 4  # on all lanes and barriers, since the last reset: ranks make the same calls, so it says who is ahead
    ENTERED = 5  # programs of the running GPU kernel that have come to its wait, of which the first may mask ranks
    IS_DECIDED = 6  # whether that one is done


GENERATION = 1 << 40


class Frame(IntEnum):
    """The int64 words that start a frame between hosts. A small message, or a status page, follows them."""

    KIND = 0
    NUM_RECEIVED = 1  # frames, from the other side
    SIGNALS = 2  # the words of `BufferLayout.signal_offsets`
    LANE = 7
    LINE = 8


FRAME_HEAD_BYTES = 8 * Frame.LINE + LINE_BYTES


class Status(IntEnum):
    """The int64 words of a status page. A byte for each rank that it has masked follows, then its error's text."""

    SLEEPER = 0  # a futex, on a line of its own, as every send reads it
    HAS_ENDED = 16  # 1 if it has left, 2 if its connection broke
    ERROR_KIND = 17
    CULPRIT = 18
    RESETS = 19  # as of the error
    HEARTBEAT = 20
    POSITION = 21  # two words: resets, then steps since
    GENERATION = 23  # the last mask reset that it took part in
    ROLL_CALL = 24  # the mask reset that it has come to


STATUS_MASK_OFFSET = 2 * LINE_BYTES
STATUS_TEXT_OFFSET = STATUS_MASK_OFFSET + MAX_RANKS


@dataclass(frozen=True)
class LaneLayout:
    """Two slots and their lines. Only `offset` counts from the buffer's base; the others count from the lane's."""

    num_ranks: int
    offset: int
    num_bytes: int
    can_shrink: bool = False  # a masked rank may still write, so no sender ever writes outside its own part

    @staticmethod
    def bytes_for(num_ranks: int, slot_bytes: int) -> int:
        """What to ask a buffer for, so that a lane's slots hold `slot_bytes` each."""
        head_bytes = LaneLayout(num_ranks, 0, 0).head_bytes
        lane_bytes = align(head_bytes + 2 * align(slot_bytes, num_ranks * LINE_BYTES), PAGE_BYTES)
        return lane_bytes + _control_bytes(num_ranks) + STATUS_BYTES

    @property
    def credits_offset(self) -> int:
        """One line per peer. Its word `slot` is the last call that the peer has read from that slot of its own.

        From word 2 on it holds the zero-copy rows that the peer offers: the call, then four words that name them.
        """
        return 2 * self.num_ranks * LINE_BYTES

    @property
    def counters_offset(self) -> int:
        return 3 * self.num_ranks * LINE_BYTES

    @property
    def head_bytes(self) -> int:
        return align(self.counters_offset + LINE_BYTES, PAGE_BYTES)

    @property
    def part_bytes(self) -> int:
        return max(0, self.num_bytes - self.head_bytes) // (2 * self.num_ranks * LINE_BYTES) * LINE_BYTES

    @property
    def slot_bytes(self) -> int:
        return self.num_ranks * self.part_bytes

    def line_offset(self, sequence: int, sender: int) -> int:
        """From the buffer's base, as is `slot_offset`."""
        return self.offset + (sequence % 2 * self.num_ranks + sender) * LINE_BYTES

    def slot_offset(self, sequence: int) -> int:
        return self.offset + self.head_bytes + sequence % 2 * self.slot_bytes


def _control_bytes(num_ranks: int) -> int:
    return align((1 + num_ranks) * LINE_BYTES + 16 * num_ranks, PAGE_BYTES)


class BufferLayout:
    """One rank's memory. The control region and the status page come out of the bytes that the caller allows."""

    def __init__(self, num_ranks: int, low_latency_bytes: int, high_throughput_bytes: int, can_shrink: bool) -> None:
        self.num_ranks, self.can_shrink = num_ranks, can_shrink
        # A message fills a part at most, except in a combine by pick, where one rank may return every pick.
        most_parts = min(num_ranks, DEFAULT_TOPK + 1)
        if can_shrink:
            low_latency_bytes, most_parts = most_parts * low_latency_bytes, 1
        self.low_latency = self._lane(0, low_latency_bytes)
        self.high_throughput = self._lane(self.low_latency.num_bytes, high_throughput_bytes)
        self.lanes = self.low_latency, self.high_throughput
        self.control_offset = self.high_throughput.offset + self.high_throughput.num_bytes
        self.mask_offset = self.control_offset + (1 + num_ranks) * LINE_BYTES
        self.bytes_sent_offset = self.mask_offset + 8 * num_ranks
        self.num_bytes = self.control_offset + _control_bytes(num_ranks)

        self._staged_low_latency = LINE_BYTES + most_parts * self.low_latency.part_bytes
        self._staged_high_throughput = LINE_BYTES + self.high_throughput.part_bytes
        self.staging_bytes = 2 * (self._staged_low_latency + self._staged_high_throughput)
        """What a rank needs beside its buffer, for each peer that it does not map."""

    def signal_offsets(self, sender: int) -> list[int]:
        """The words that `sender` stores beside its lines: each lane's two credits, then its barrier word.

        A lane without slots has no lines either, so its credits go to spare words of the barrier line.
        """
        barrier = self.control_offset + (1 + sender) * LINE_BYTES
        lines = (
            lane.offset + lane.credits_offset + sender * LINE_BYTES if lane.slot_bytes else barrier + 8
            for lane in self.lanes
        )
        return [*(line + 8 * slot for line in lines for slot in range(2)), barrier]

    def spans_written_by(self, sender: int) -> list[slice]:
        """The pages of another rank's buffer that `sender` may write to, in order and with gaps between them."""
        spans = []
        for lane in self.lanes:
            spans.append((lane.offset, min(lane.head_bytes, lane.num_bytes)))
            for slot in map(lane.slot_offset, range(2 * bool(lane.slot_bytes))):
                is_anywhere = lane is self.low_latency and not self.can_shrink  # in a combine by pick
                spans.append(
                    (slot, lane.slot_bytes) if is_anywhere else (slot + sender * lane.part_bytes, lane.part_bytes)
                )
        merged = [slice(0, 0)]
        for start, size in (*spans, (self.control_offset, self.num_bytes - self.control_offset)):
            low = start // PAGE_BYTES * PAGE_BYTES
            merged.append(slice(merged.pop().start if low <= merged[-1].stop else low, align(start + size, PAGE_BYTES)))
        return [span for span in merged if span.start < span.stop]

    def staging_of(self, lane: LaneLayout) -> tuple[int, int]:
        """Where a lane's two slots start in one peer's staging, and the size of each: a line, then a message."""
        if lane is self.low_latency:
            return 0, self._staged_low_latency
        return 2 * self._staged_low_latency, self._staged_high_throughput

    def _lane(self, offset: int, allowed_bytes: int) -> LaneLayout:
        usable = allowed_bytes // PAGE_BYTES * PAGE_BYTES - _control_bytes(self.num_ranks) - STATUS_BYTES
        return LaneLayout(self.num_ranks, offset, max(0, usable), self.can_shrink)


class Rows(IntEnum):
    """Which output row a received token lands on."""

    PADDED = 0  # [L, R*C]: by expert, each with room for every token
    BY_RANK = 1  # one row per token
    PACKED = 2  # by expert, each group starting at a multiple of the alignment


class Cast(IntEnum):
    """What a dispatch does to a token before it sends it."""

    NONE = 0
    FP8 = 1
    FP8_ROUND_SCALE = 2
    FP8_UE8M0 = 3


class Call(IntEnum):
    LOW_LATENCY_DISPATCH = 1
    LOW_LATENCY_COMBINE = 2
    DISPATCH = 3
    COMBINE = 4


class Fingerprint(NamedTuple):
    """What all ranks must agree on in one call, beside the line's ORIGIN and ROUND_TOKENS."""

    call: int
    dtype: int
    hidden: int
    num_topk: int
    num_experts: int
    has_weights: int
    cast: int = 0
    scale_bytes: int = 0
    use_logfmt: int = 0


class Entry(IntEnum):
    """The words of a head, and of an entry in a route's received block."""

    TOKEN = 0
    RETURN_ROW = 1  # where a combine by pick puts the token's first row from this rank
    PICKS = 2  # K picks, then K weights


class RouteFormat(NamedTuple):
    """Where a dispatch notes what it did, for the combines that undo it. Offsets count int32 words.

    A route has two blocks. The *sent* block starts with the words below, and ends with one entry per token of this
    rank: ids [K], weights [K]. The *received* block has one entry per token that arrived, sorted by (source, token):
    token, return row, rows [K], weights [K]. A row is -1 for another rank's expert, and `-2 - row` for a repeat.
    """

    rank: int
    num_ranks: int
    num_experts: int
    num_local_experts: int
    num_topk: int
    rows: int  # a `Rows`
    # Words 0 and 1 hold the dispatch's sequence number.
    max_tokens_at: int  # the most tokens that any rank sent
    rank_ends_at: int  # [R]: tokens received from ranks 0 to i
    expert_counts_at: int  # [L]
    expert_ends_at: int  # [L]: where each expert's rows end (PACKED), or the running sum of aligned counts
    matrix_at: int  # [R, R]: tokens that ranks 0 to i sent to rank j; absent for PADDED
    headers_at: int  # [R, 1 + R + L]: the first round's headers; absent for PADDED
    cursors_at: int  # [2, R, L + 1]: each source's next row per expert, then its next entry, by round parity
    tokens_at: int
    entry_words: int

    @staticmethod
    def of(rank: int, num_ranks: int, num_experts: int, num_topk: int, rows: Rows) -> "RouteFormat":
        local = ceil_div(num_experts, num_ranks)  # offsets are the same on every rank, so GPU kernels can be too
        counts_at = align(3 + num_ranks, 4)  # callers hand this table to kernels that want 16-byte alignment
        ends_at = align(counts_at + local, 4)
        matrix_at = align(ends_at + local, 4)
        num_kept = 0 if rows == Rows.PADDED else num_ranks
        headers_at = matrix_at + num_kept * num_ranks
        cursors_at = headers_at + num_kept * (1 + num_ranks + local)
        return RouteFormat(
            rank=rank,
            num_ranks=num_ranks,
            num_experts=num_experts,
            num_local_experts=len(experts_of(rank, num_ranks, num_experts)),
            num_topk=num_topk,
            rows=int(rows),
            max_tokens_at=2,
            rank_ends_at=3,
            expert_counts_at=counts_at,
            expert_ends_at=ends_at,
            matrix_at=matrix_at,
            headers_at=headers_at,
            cursors_at=cursors_at,
            tokens_at=align(cursors_at + 2 * num_ranks * (local + 1), 4),
            entry_words=Entry.PICKS + 2 * num_topk,
        )

    def sent_words(self, num_tokens: int) -> int:
        return self.tokens_at + 2 * self.num_topk * num_tokens


class DispatchFormat(NamedTuple):
    """A dispatch message.

    The first round's header holds the sender's token count, its tokens for each rank [R], and its tokens for each of
    the receiver's experts [L]. A head's ids are local to the receiver, and -1 for other ranks' experts. Its body is in
    the same message or, from another host, in the message to the sender's gateway.
    """

    fingerprint: Fingerprint
    route: RouteFormat
    token_bytes: int  # a row of the input
    payload_bytes: int  # a row on the wire, and of the output
    header_bytes: int
    body_at: int  # the word of a head that numbers its body
    head_bytes: int
    payload_offset: int  # in a body
    body_bytes: int

    @staticmethod
    def of(
        route: RouteFormat,
        dtype: torch.dtype,
        hidden: int,
        *,
        cast: Cast = Cast.NONE,
        scale_bytes: int = 0,
        has_weights: bool = False,
    ) -> "DispatchFormat":
        """`scale_bytes` is for tokens that the caller has quantised; a `cast` brings its own scales."""
        token_bytes = payload_bytes = hidden * dtype.itemsize
        if cast != Cast.NONE:
            groups = ceil_div(hidden, GROUP)
            payload_bytes, scale_bytes = hidden, align(groups, 4) if cast == Cast.FP8_UE8M0 else 4 * groups
        call = Call.LOW_LATENCY_DISPATCH if route.rows == Rows.PADDED else Call.DISPATCH
        body_at = Entry.PICKS + route.num_topk * (1 + has_weights)
        payload_offset = align(scale_bytes, ROW_ALIGNMENT)
        return DispatchFormat(
            fingerprint=_fingerprint(call, route, dtype, hidden, has_weights, cast=int(cast), scale_bytes=scale_bytes),
            route=route,
            token_bytes=token_bytes,
            payload_bytes=payload_bytes,
            header_bytes=align(4 * (1 + route.num_ranks + ceil_div(route.num_experts, route.num_ranks)), LINE_BYTES),
            body_at=body_at,
            head_bytes=align(4 * (body_at + 1), 16),
            payload_offset=payload_offset,
            body_bytes=align(payload_offset + payload_bytes, ROW_ALIGNMENT),
        )

    @property
    def record_bytes(self) -> int:
        return self.head_bytes + self.body_bytes

    def slot_bytes(self, round_tokens: int) -> int:
        """The header starts at the first line boundary after the room for heads."""
        return self.route.num_ranks * (LINE_BYTES + self.header_bytes + round_tokens * self.record_bytes)


class CombineFormat(NamedTuple):
    """A combine message: records of a payload, then LogFMT's ranges or the K weights that travel back.

    By pick, each pick's row returns on its own. By rank, the expert's rank sums a token's rows and returns one.
    In LogFMT each group of channels keeps its place in the payload, and fills 160 bytes of it.
    """

    fingerprint: Fingerprint
    route: RouteFormat
    by_pick: int
    by_host: int  # the rows from each other host come summed, from the gateway there
    token_bytes: int
    extras_offset: int
    record_bytes: int

    @staticmethod
    def of(
        route: RouteFormat,
        dtype: torch.dtype,
        hidden: int,
        *,
        has_weights: bool = False,
        use_logfmt: bool = False,
        by_host: bool = False,
    ) -> "CombineFormat":
        """With PADDED rows, `has_weights` says that the dispatch carried them, so the expert's rank applies them."""
        padded = route.rows == Rows.PADDED
        call = Call.LOW_LATENCY_COMBINE if padded else Call.COMBINE
        extras_offset = align(hidden * dtype.itemsize, 16)
        extras_bytes = 8 * (hidden // GROUP) * use_logfmt if padded else 4 * route.num_topk * has_weights
        return CombineFormat(
            fingerprint=_fingerprint(call, route, dtype, hidden, has_weights, use_logfmt=int(use_logfmt)),
            route=route,
            by_pick=int(padded and not has_weights),
            by_host=int(by_host),
            token_bytes=hidden * dtype.itemsize,
            extras_offset=extras_offset,
            record_bytes=align(extras_offset + extras_bytes, ROW_ALIGNMENT),
        )

    def slot_bytes(self, round_tokens: int) -> int:
        if self.by_pick:  # behind the rows, the receiver keeps each pick's column and weight until it sums them
            return round_tokens * self.route.num_topk * (self.record_bytes + 8)
        if self.by_host:  # the index gives each token's waiting record, or -1
            return self.route.num_ranks * (ROW_ALIGNMENT + round_tokens * (2 * self.record_bytes + 4))
        return self.route.num_ranks * round_tokens * self.record_bytes


def _fingerprint(
    call: Call, route: RouteFormat, dtype: torch.dtype, hidden: int, has_weights: bool, **rest: int
) -> Fingerprint:
    return Fingerprint(
        int(call), DTYPES.index(dtype), hidden, route.num_topk, route.num_experts, int(has_weights), **rest
    )


def round_tokens_in(lane: LaneLayout, message: DispatchFormat | CombineFormat) -> int:
    """The most tokens per rank that one round of `message` can move through `lane`."""
    fixed = message.slot_bytes(0)
    is_confined = lane.can_shrink and isinstance(message, CombineFormat) and message.by_pick
    return max(0, (lane.part_bytes if is_confined else lane.slot_bytes) - fixed) // (message.slot_bytes(1) - fixed)


def low_latency_bytes(
    max_tokens: int, hidden: int, num_ranks: int, num_experts: int, num_topk: int, dtype: torch.dtype
) -> int:
    """Bytes that fit every kind of low-latency call of this shape."""
    route = RouteFormat.of(0, num_ranks, num_experts, num_topk, Rows.PADDED)
    messages: tuple[DispatchFormat | CombineFormat, ...] = (
        *(DispatchFormat.of(route, dtype, hidden, cast=cast, has_weights=True) for cast in (Cast.NONE, Cast.FP8)),
        *(CombineFormat.of(route, dtype, hidden, has_weights=summed, use_logfmt=True) for summed in (False, True)),
    )
    return LaneLayout.bytes_for(num_ranks, max(message.slot_bytes(max_tokens) for message in messages))


def default_round_tokens(num_ranks: int) -> int:
    """Fewer tokens per rank as ranks are added, which keeps the buffer's size level."""
    return max(16, min(512, 4096 // num_ranks))


def high_throughput_bytes(token_bytes: int, num_ranks: int, round_tokens: int) -> int:
    """Bytes that move about `round_tokens` tokens per rank in a round. Any number of tokens fits, in more rounds."""
    route = RouteFormat.of(0, num_ranks, 256 * num_ranks, max(DEFAULT_TOPK, num_ranks), Rows.BY_RANK)
    return LaneLayout.bytes_for(
        num_ranks, DispatchFormat.of(route, torch.uint8, token_bytes, has_weights=True).slot_bytes(round_tokens)
    )
