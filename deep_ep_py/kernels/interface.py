"""The contract between the exchange and a kernel set. `csrc/contract.h` is its C++ side.

Every tensor is passed as the address of contiguous memory, and 0 means absent.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol, TypeVar

import torch

from deep_ep_py.layout import BufferLayout, CombineFormat, DispatchFormat, LaneLayout, RouteFormat
from deep_ep_py.links.interface import Link
from deep_ep_py.topology import Topology

# The phases of a round. A step may be asked for several, and does them in this order.
SEND = 1  # wait for credit, write to every peer, release the lines
FORWARD = 2  # in a combine by host: wait for this host's rows, sum them as a gateway, release the other hosts' lines
PEEK = 4  # wait for the lines and fill the route's counts; the messages stay where they are
RECEIVE = 8  # wait for the lines, read the messages, give credit
RECLAIM = 16  # in a combine with a loan: wait until the ranks that borrowed have read the rows


class CountArgs(NamedTuple):
    num_tokens: int
    topk_idx: int
    id_bytes: int
    per_rank: int  # int32 [R]
    per_expert: int  # int32 [E]
    in_rank: int  # bool [T, R]


class DispatchArgs(NamedTuple):
    num_tokens: int
    round_tokens: int
    max_workers: int  # threads or SMs
    in_place: int  # whether x outlives the receive, so that this rank's own rows may skip the slot
    x: int
    topk_idx: int
    id_bytes: int
    topk_weights: int
    sent: int  # the route's two blocks
    received: int = 0
    num_entries: int = 0  # room in `received`
    num_rows: int = 0  # room in the outputs
    recv_x: int = 0
    recv_scales: int = 0
    # Words from one scale of a row to its next, or 0 for row-major scales. PADDED rows restart for each expert.
    scale_stride: int = 0
    expert_stats: int = 0
    wait_stats: int = 0
    layer: int = -1  # whose placement gave the ids
    # Only with PADDED rows
    src_info: int = 0
    layout_range: int = 0
    # Only with the other rows
    scales: int = 0
    origin: int = 0  # the sent block of the route that this dispatch repeats
    recv_topk_idx: int = 0
    recv_topk_weights: int = 0
    alignment: int = 1
    zero_padding: int = 0
    token_bound: int = 0  # the rounds that this rank will run cover this many tokens; 0 if it runs all
    only_counts: int = 0  # the round carries headers and no tokens
    agreed: int = 0  # the sent block whose most tokens the header announces, in place of this rank's own


class CombineArgs(NamedTuple):
    num_tokens: int
    round_tokens: int
    max_workers: int
    in_place: int
    x: int
    num_rows: int
    sent: int
    received: int
    num_entries: int
    out: int
    # Only with PADDED rows
    topk_idx: int = 0
    id_bytes: int = 0
    topk_weights: int = 0
    wait_stats: int = 0
    loan: int = 0  # words that name x's memory. Two ranks that both pass them read each other's rows in place
    # Only with the other rows
    row_weights: int = 0
    out_weights: int = 0
    bias_0: int = 0
    bias_1: int = 0


class Fault(IntEnum):
    """What a kernel reports. The comments give the values that follow the code."""

    NONE = 0
    # The exchange cannot go on.
    WAITING = 1  # no values: the report's MISSING words say for whom. Only this one may be tried again.
    DEADLINE = 2  # likewise
    MISMATCH = 3  # peer, the offset of the slot's lines in the buffer
    CORRUPT = 4  # peer
    TOO_MANY_ROWS = 5  # needed, room
    TOO_MANY_TOKENS = 6  # a peer's tokens, this rank's bound
    EVICTED = 7  # no values: the host said so
    # An argument is bad. The CPU kernels send nothing; the GPU kernels skip the pick and go on.
    BAD_ID = 8  # token, id, number of experts
    NOT_DISPATCHED = 9  # token, id
    WEIGHT_CHANGED = 10  # token, pick


class Report(IntEnum):
    """The int64 words through which kernels and the host talk. The host can read them at any time."""

    FAULT = 0  # a code and three values
    REFUSAL = 4  # likewise, for a bad argument
    POSITION = 8  # of a wait that takes long: the buffer's resets, then 3 for each send since and a `Wait`
    HEARTBEAT = 10  # changes while a GPU kernel is in such a wait
    IS_EVICTED = 11  # written by the host
    COLUMNS = 16  # a word for each rank, in each `Column`


class Column(IntEnum):
    MISSING = 0  # written by a kernel that gives up
    WAITED_NS = 1  # a running total
    # Only for kernels that wait on their own
    GONE = 2  # from the host: give up on the rank if this is above the buffer's count of resets
    EXCUSES = 3  # from the host: restart the rank's deadline when this changes
    MASKED = 4  # to the host


class Wait(IntEnum):
    """The waits between one send and the next. Each is for what other ranks do after an earlier one."""

    NEIGHBOURS = 0
    MESSAGES = 1
    CREDIT = 2


class Site(NamedTuple):
    """The buffer that a kernel set is bound to."""

    rank: int
    layout: BufferLayout
    link: Link
    topology: Topology
    sleepers: list[int]  # each rank's futex word
    report: torch.Tensor
    has_own_core: bool


Args = TypeVar("Args", DispatchArgs, CombineArgs)

Step = Callable[[int, int, int, Args], int]
"""`step(phases, ticket, round, args)` returns the phases that it has not done; the report says why.

A send leaves its sequence number in the ticket word of that index, where its receive finds it. A phase that is not
done has changed nothing. A GPU step only queues work, so its faults show in the report later.
"""


class Kernels(Protocol):
    """The steps of the exchange on one device, bound to one buffer.

    They neither wait for, read from nor write to a rank whose word in the buffer's mask is set.
    """

    is_synchronous: bool
    """Whether a step has finished when it returns. If not, the host must keep its columns of the report up to date."""

    def dispatch_step(self, lane: LaneLayout, message: DispatchFormat) -> Step[DispatchArgs]: ...

    def combine_step(self, lane: LaneLayout, message: CombineFormat) -> Step[CombineArgs]: ...

    def count_step(self, route: RouteFormat) -> Callable[[CountArgs], int]:
        """Counts a routing, and touches no lane. It returns 1 if it refuses an id."""

    def meet(self, phases: int) -> int:
        """A barrier on the control lines: SEND arrives, RECEIVE waits for the others. Returns as a step does."""
