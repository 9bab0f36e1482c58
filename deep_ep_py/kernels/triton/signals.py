"""Lines, credits and barriers. A kernel signals from the last of its programs to finish."""

import triton
import triton.language as tl

from deep_ep_py.kernels.triton import remote
from deep_ep_py.kernels.triton.peers import entry, holders_buffer, is_in, is_masked, mapped, mask_words
from deep_ep_py.kernels.triton.primitives import any_of, pointer, store_release
from deep_ep_py.kernels.triton.reports import fail, has_failed
from deep_ep_py.kernels.triton.spec import Launch
from deep_ep_py.kernels.triton.waits import acquire


@triton.jit
def counters(s: Launch, F: tl.constexpr) -> tl.tensor:
    return pointer(s.base + s.lane + F.counters_offset, tl.int64)


@triton.jit
def lines_offset(s: Launch, sequence: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return s.lane + (sequence & 1) * (F.R * F.LINE_BYTES)


@triton.jit
def slot_offset(s: Launch, sequence: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return s.lane + F.head_bytes + (sequence & 1) * F.R * s.part_bytes


@triton.jit
def _credits_offset(s: Launch, sequence: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return s.lane + F.credits_offset + (sequence & 1) * 8


@triton.jit
def _staging(s: Launch, peer: tl.tensor, sequence: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return entry(s, F.STAGING, peer, 0, F) + s.staging_offset + (sequence & 1) * s.staging_bytes


@triton.jit
def outbox(s: Launch, peer: tl.tensor, sequence: tl.tensor, offset: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Where to write the message that starts at `offset` of `peer`'s slot."""
    base = mapped(s, peer, F)
    address = base + slot_offset(s, sequence, F) + offset
    if F.has_staging:
        address = tl.where(base != 0, address, _staging(s, peer, sequence, F) + F.LINE_BYTES)
    if F.can_shrink:  # nobody reads a masked rank's part of this rank's slot
        address = tl.where(is_masked(s, peer, F), s.base + slot_offset(s, sequence, F) + s.part_bytes * peer, address)
    return address


@triton.jit
def pick_rows_offset(s: Launch, sender: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Where in a slot the rows that `sender` returns by pick are numbered from."""
    return s.part_bytes * sender * F.can_shrink


@triton.jit
def _is_remote(s: Launch, AUDIENCE: tl.constexpr, peer: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return (mapped(s, peer, F) == 0) & is_in(s, AUDIENCE, peer, F)


@triton.jit
def _release_mapped(s: Launch, AUDIENCE: tl.constexpr, offset: tl.tensor, value: tl.tensor, F: tl.constexpr) -> None:
    ranks = tl.arange(0, F.WIDE)
    bases = tl.where(is_in(s, AUDIENCE, ranks, F), mapped(s, ranks, F), 0)
    tl.debug_barrier()  # or the signal could overtake the stores of other warps
    store_release(pointer(bases + offset, tl.int64), tl.zeros([F.WIDE], tl.int64) + value, bases != 0)


@triton.jit
def _release(s: Launch, offset: tl.tensor, value: tl.tensor, F: tl.constexpr) -> None:
    """Stores `value` at `offset` of every rank's buffer, after all that this rank has read or written so far."""
    _release_mapped(s, F.EVERYONE, offset, value, F)
    if F.has_staging:
        for peer in range(F.R):
            if _is_remote(s, F.EVERYONE, peer, F):
                remote.signal(s.base + offset, value, peer)


@triton.jit
def is_last_program(s: Launch, F: tl.constexpr) -> tl.tensor:
    """Every program calls this once, when it is done. The last thereby acquires what all the others did."""
    finished = counters(s, F) + F.FINISHED
    tl.debug_barrier()
    is_last = tl.atomic_add(finished, 1, sem="acq_rel") == tl.num_programs(0) - 1
    if is_last:
        tl.store(finished, 0)
        tl.store(pointer(s.control, tl.int64) + F.REFUSED, 0)
        if F.can_shrink:
            tl.store(pointer(s.control, tl.int64) + F.ENTERED, 0)
            tl.store(pointer(s.control, tl.int64) + F.IS_DECIDED, 0)
    return is_last


@triton.jit
def await_credit(s: Launch, F: tl.constexpr) -> tuple:
    """Returns the sequence number of this send, and whether its slot is free."""
    sequence = tl.load(counters(s, F) + F.SENT) + 1
    return sequence, acquire(
        s, F.CREDIT, s.base + _credits_offset(s, sequence, F), sequence - 2, tl.zeros((), tl.int64), F
    )


@triton.jit
def describe(
    s: Launch, peers: tl.tensor, sequence: tl.tensor, terms: tl.tuple, extent: tl.tuple, F: tl.constexpr
) -> None:
    """Fills in the lines of a vector of `peers`, all but their sequence numbers.

    `terms` is (count, origin, round tokens), and `extent` is the message's (offset in the slot, bytes).
    """
    count, origin, round_tokens = terms
    bases, index = mapped(s, peers, F), tl.arange(0, 16)[None, :]
    lines = bases + lines_offset(s, sequence, F) + s.rank * F.LINE_BYTES
    if F.has_staging:
        lines = tl.where(bases != 0, lines, _staging(s, peers, sequence, F))
    words = tl.where(index == F.ORIGIN, origin, tl.where(index == F.ROUND_TOKENS, round_tokens, 0)).to(tl.int64)
    for term in tl.static_range(F.NUM_TERMS):
        words = tl.where(index == F.FINGERPRINT + term, (F.fingerprint >> 32 * term) & 0xFFFFFFFF, words)
    words = tl.where(index == F.MESSAGE_OFFSET, (tl.zeros(peers.shape, tl.int64) + extent[0])[:, None], words)
    words = tl.where(index == F.COUNT, count[:, None], words)
    words = tl.where(index == F.MESSAGE_BYTES, extent[1][:, None], words)
    is_told = is_in(s, F.EVERYONE, peers, F)
    tl.atomic_add(mask_words(s, F) + F.R + peers, F.LINE_BYTES + extent[1], mask=is_told, sem="relaxed")
    tl.store(pointer(lines, tl.int64)[:, None] + index, words, mask=is_told[:, None] & (index > 0))


@triton.jit
def _count_send(s: Launch, F: tl.constexpr) -> None:
    tl.atomic_add(pointer(s.control, tl.int64) + F.SENDS, 1, sem="relaxed")


@triton.jit
def post(s: Launch, AUDIENCE: tl.constexpr, sequence: tl.tensor, F: tl.constexpr) -> None:
    """Ends a send kernel: the last program tells every rank that its message is complete."""
    if is_last_program(s, F):  # noqa: SIM102
        if not has_failed(s, F):
            if AUDIENCE != F.GATHERED:
                _count_send(s, F)
            tl.store(counters(s, F) + F.SENT, sequence)
            tl.store(counters(s, F) + F.TICKETS + s.ticket, sequence)
            line = lines_offset(s, sequence, F) + s.rank * F.LINE_BYTES
            _release_mapped(s, AUDIENCE, line, sequence, F)
            if F.has_staging:
                _put_messages(s, AUDIENCE, sequence, s.base + line, F)


@triton.jit
def _put_messages(s: Launch, AUDIENCE: tl.constexpr, sequence: tl.tensor, line: tl.tensor, F: tl.constexpr) -> None:
    """Each remote rank gets its message in one put, and then its line in one put-with-signal."""
    for step in range(F.R):
        peer = (s.rank + step) % F.R  # so that the ranks do not all start with the same one
        if _is_remote(s, AUDIENCE, peer, F):
            staging = _staging(s, peer, sequence, F)
            num_bytes = tl.load(pointer(staging, tl.int64) + F.MESSAGE_BYTES)
            if num_bytes > 0:
                to = s.base + slot_offset(s, sequence, F) + tl.load(pointer(staging, tl.int64) + F.MESSAGE_OFFSET)
                remote.put(to, staging + F.LINE_BYTES, num_bytes, peer)
    remote.fence()
    for step in range(F.R):
        peer = (s.rank + step) % F.R
        if _is_remote(s, AUDIENCE, peer, F):
            remote.put_signal(line + 8, _staging(s, peer, sequence, F) + 8, F.LINE_BYTES - 8, line, sequence, peer)


@triton.jit
def await_messages(s: Launch, WAIT: tl.constexpr, stats: tl.tensor, F: tl.constexpr) -> tuple:
    """Returns the sequence number of this receive, and whether every rank has posted it on the same terms."""
    sequence = tl.load(counters(s, F) + F.TICKETS + s.ticket)
    offset = lines_offset(s, sequence, F)
    is_ready = acquire(s, WAIT, s.base + offset, sequence, stats, F)
    if is_ready:
        ranks, index = tl.arange(0, F.RP), tl.arange(0, 16)[None, :]
        lines = pointer(s.base + offset, tl.int64) + index
        is_term = (index != F.COUNT) & (index < F.FINGERPRINT + F.NUM_TERMS)
        mask = is_in(s, F.DIRECT if WAIT == F.NEIGHBOURS else F.EVERYONE, ranks, F)[:, None] & is_term
        differs = mask & (tl.load(lines + 16 * ranks[:, None], mask=mask) != tl.load(lines + 16 * s.rank))
        is_ready = not any_of(differs)
        if not is_ready:
            fail(s, F.MISMATCH, tl.min(tl.where(differs, ranks[:, None], F.R)), offset, F)
    return sequence, is_ready


@triton.jit
def await_holders(s: Launch, sequence: tl.tensor, stats: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Whether the messages to this host's gateways have come too."""
    first = holders_buffer(s, tl.arange(0, F.WIDE), F) + lines_offset(s, sequence, F)
    return acquire(s, F.MESSAGES, first, sequence, stats, F)


@triton.jit
def count_from(s: Launch, sender: tl.tensor, sequence: tl.tensor, F: tl.constexpr) -> tl.tensor:
    lines = pointer(s.base + lines_offset(s, sequence, F), tl.int64)
    return tl.load(lines + 16 * sender + F.COUNT, mask=is_in(s, F.EVERYONE, sender, F), other=0)


@triton.jit
def give_credit(s: Launch, sequence: tl.tensor, F: tl.constexpr) -> None:
    _release(s, _credits_offset(s, sequence, F) + s.rank * F.LINE_BYTES, sequence, F)


@triton.jit
def arrive(s: Launch, F: tl.constexpr) -> None:
    """The first half of a barrier, in one program."""
    number = tl.atomic_add(pointer(s.control, tl.int64) + F.MEETINGS, 1, sem="relaxed") + 1
    _count_send(s, F)
    if F.has_staging:
        remote.fence()  # a credit that arrived after the barrier would land on lines that were zeroed
    if not has_failed(s, F):
        _release(s, s.control - s.base + (1 + s.rank) * F.LINE_BYTES, number, F)


@triton.jit
def await_arrivals(s: Launch, F: tl.constexpr) -> None:
    number = tl.load(pointer(s.control, tl.int64) + F.MEETINGS)
    acquire(s, F.MESSAGES, s.control + F.LINE_BYTES, number, tl.zeros((), tl.int64), F)
