"""Signal and wait. No program waits for another of its own kernel: the last one to finish signals."""

import triton
import triton.language as tl

from deep_ep_py.kernels.triton import remote
from deep_ep_py.kernels.triton.primitives import any_of, clock_ns, flag, load_acquire, pause, pointer, store_release
from deep_ep_py.kernels.triton.spec import Launch

_PATIENCE_NS = tl.constexpr(100_000)  # only a longer wait reads the host's "gone" words, which is slow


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
def mapped(s: Launch, peer: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The buffer of `peer`, which may be a vector of ranks; 0 if it is not mapped."""
    return tl.load(pointer(s.peers, tl.int64) + peer, mask=peer < F.R, other=0)


@triton.jit
def _staging(s: Launch, peer: tl.tensor, sequence: tl.tensor, F: tl.constexpr) -> tl.tensor:
    start = tl.load(pointer(s.peers, tl.int64) + F.R + peer, mask=peer < F.R, other=0)
    return start + s.staging_offset + (sequence & 1) * s.staging_bytes


@triton.jit
def outbox(s: Launch, peer: tl.tensor, sequence: tl.tensor, offset: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Where to write the message that starts at `offset` of `peer`'s slot."""
    base = mapped(s, peer, F)
    address = base + slot_offset(s, sequence, F) + offset
    if F.has_staging:
        address = tl.where(base != 0, address, _staging(s, peer, sequence, F) + F.LINE_BYTES)
    return address


@triton.jit
def _report(
    s: Launch, at: tl.constexpr, code: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, F: tl.constexpr
) -> None:
    words, index = pointer(s.report, tl.int64) + at, tl.arange(0, F.WIDE)  # so that one thread stores each word
    numbers = tl.where(index == 1, a, tl.where(index == 2, b, c)).to(tl.int64)
    tl.store(words + index, numbers, mask=(index > 0) & (index < 4))
    tl.debug_barrier()  # the host reads the code first
    store_release(words + index, tl.zeros([F.WIDE], tl.int64) + code, index == 0)


@triton.jit
def _is_first_to_set(s: Launch, word: tl.constexpr) -> tl.tensor:
    return tl.atomic_xchg(pointer(s.control, tl.int64) + word, 1, sem="relaxed") == 0


@triton.jit
def fail(s: Launch, code: tl.constexpr, a: tl.tensor, b: tl.tensor, F: tl.constexpr) -> None:
    """Stops the buffer: until the host resets it, every wait fails at once and nothing is signalled."""
    if _is_first_to_set(s, F.FAILED):
        _report(s, F.FAULT, code, a, b, 0, F)


@triton.jit
def refuse(s: Launch, code: tl.constexpr, token: tl.tensor, value: tl.tensor, F: tl.constexpr) -> None:
    if _is_first_to_set(s, F.REFUSED):
        _report(s, F.REFUSAL, code, token, value, F.E, F)


@triton.jit
def has_failed(s: Launch, F: tl.constexpr) -> tl.tensor:
    # One thread does a scalar atomic and shares the result, so the whole program branches alike.
    return tl.atomic_add(pointer(s.control, tl.int64) + F.FAILED, 0, sem="relaxed") != 0


@triton.jit
def _acquire(s: Launch, offset: tl.tensor, value: tl.tensor, stats: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Waits until each rank's word, one line after another from `offset`, has reached `value`. False if it fails.

    Threads see different clocks and words. The vectors are as wide as the program, so each maximum is taken over all
    its threads, and they all leave the loop together.
    """
    ranks = tl.arange(0, F.WIDE)
    words, control = pointer(s.base + offset + ranks * F.LINE_BYTES, tl.int64), pointer(s.control, tl.int64)
    report = pointer(s.report, tl.int64) + F.MISSING + ranks
    resets, start = tl.load(control + F.RESETS), clock_ns()
    waited, states = tl.zeros([F.WIDE], tl.int64), (ranks < F.R).to(tl.int32)
    state = tl.full((), 1, tl.int32)  # of a rank, and the worst of all: 0 arrived, 1 awaited, 2 given up, 3 failed
    while state == 1:
        elapsed = clock_ns() - start
        # A rank may do its part and then leave, so its line is read after its "gone" word.
        gone = tl.load(report + F.R, mask=(states == 1) & flag(elapsed > _PATIENCE_NS), other=0, volatile=True)
        failed = tl.load(control + F.FAILED, volatile=True)
        is_missing = (states == 1) & (load_acquire(words, states == 1) < value)
        waited = tl.where(is_missing, elapsed, waited)
        states = tl.where(is_missing, tl.where((gone > resets) | (elapsed > s.timeout_ns), 2, 1), 0)
        state = tl.max(tl.where(failed != 0, 3, states))
        if state == 1:
            pause()
    tl.debug_barrier()  # each acquiring thread vouches for the others
    if state == 2:  # noqa: SIM102 (Triton's `and` would run both sides)
        if _is_first_to_set(s, F.FAILED):
            tl.store(report, (states == 2).to(tl.int64), mask=ranks < F.R)
            _report(s, F.FAULT, F.DEADLINE, 0, 0, 0, F)
    if (stats != 0) & (tl.program_id(0) == 0):
        tl.atomic_add(pointer(stats, tl.int64) + ranks, waited, mask=ranks < F.R, sem="relaxed")
    return state == 0


@triton.jit
def _release_mapped(s: Launch, offset: tl.tensor, value: tl.tensor, F: tl.constexpr) -> None:
    bases = mapped(s, tl.arange(0, F.WIDE), F)
    tl.debug_barrier()  # or the signal could overtake the stores of other warps
    store_release(pointer(bases + offset, tl.int64), tl.zeros([F.WIDE], tl.int64) + value, bases != 0)


@triton.jit
def _release(s: Launch, offset: tl.tensor, value: tl.tensor, F: tl.constexpr) -> None:
    """Stores `value` at `offset` of every rank's buffer, after all that this rank has read or written so far."""
    _release_mapped(s, offset, value, F)
    if F.has_staging:
        for peer in range(F.R):
            if mapped(s, peer, F) == 0:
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
    return is_last


@triton.jit
def await_credit(s: Launch, F: tl.constexpr) -> tuple:
    """Returns the sequence number of this send, and whether its slot is free."""
    sequence = tl.load(counters(s, F) + F.SENT) + 1
    return sequence, _acquire(s, _credits_offset(s, sequence, F), sequence - 2, tl.zeros((), tl.int64), F)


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
    words = tl.where(index == F.MESSAGE_OFFSET, extent[0], words)
    words = tl.where(index == F.COUNT, count[:, None], words)
    words = tl.where(index == F.MESSAGE_BYTES, (tl.zeros(peers.shape, tl.int64) + extent[1])[:, None], words)
    tl.store(pointer(lines, tl.int64)[:, None] + index, words, mask=(peers < F.R)[:, None] & (index > 0))


@triton.jit
def post(s: Launch, sequence: tl.tensor, F: tl.constexpr) -> None:
    """Ends a send kernel: the last program tells every rank that its message is complete."""
    if is_last_program(s, F):  # noqa: SIM102
        if not has_failed(s, F):
            tl.store(counters(s, F) + F.SENT, sequence)
            tl.store(counters(s, F) + F.TICKETS + s.ticket, sequence)
            line = lines_offset(s, sequence, F) + s.rank * F.LINE_BYTES
            _release_mapped(s, line, sequence, F)
            if F.has_staging:
                _put_messages(s, sequence, s.base + line, F)


@triton.jit
def _put_messages(s: Launch, sequence: tl.tensor, line: tl.tensor, F: tl.constexpr) -> None:
    """Each remote rank gets its message in one put, and then its line in one put-with-signal."""
    for step in range(F.R):
        peer = (s.rank + step) % F.R  # so that the ranks do not all start with the same one
        if mapped(s, peer, F) == 0:
            staging = _staging(s, peer, sequence, F)
            num_bytes = tl.load(pointer(staging, tl.int64) + F.MESSAGE_BYTES)
            if num_bytes > 0:
                to = s.base + slot_offset(s, sequence, F) + tl.load(pointer(staging, tl.int64) + F.MESSAGE_OFFSET)
                remote.put(to, staging + F.LINE_BYTES, num_bytes, peer)
    remote.fence()
    for step in range(F.R):
        peer = (s.rank + step) % F.R
        if mapped(s, peer, F) == 0:
            remote.put_signal(line + 8, _staging(s, peer, sequence, F) + 8, F.LINE_BYTES - 8, line, sequence, peer)


@triton.jit
def await_messages(s: Launch, stats: tl.tensor, F: tl.constexpr) -> tuple:
    """Returns the sequence number of this receive, and whether every rank has posted it on the same terms."""
    sequence = tl.load(counters(s, F) + F.TICKETS + s.ticket)
    offset = lines_offset(s, sequence, F)
    is_ready = _acquire(s, offset, sequence, stats, F)
    if is_ready:
        ranks, index = tl.arange(0, F.RP), tl.arange(0, 16)[None, :]
        lines = pointer(s.base + offset, tl.int64) + index
        is_term = (index != F.COUNT) & (index < F.FINGERPRINT + F.NUM_TERMS)
        mask = (ranks < F.R)[:, None] & is_term
        differs = mask & (tl.load(lines + 16 * ranks[:, None], mask=mask) != tl.load(lines + 16 * s.rank))
        is_ready = not any_of(differs)
        if not is_ready:
            fail(s, F.MISMATCH, tl.min(tl.where(differs, ranks[:, None], F.R)), offset, F)
    return sequence, is_ready


@triton.jit
def count_from(s: Launch, sender: tl.tensor, sequence: tl.tensor, F: tl.constexpr) -> tl.tensor:
    lines = pointer(s.base + lines_offset(s, sequence, F), tl.int64)
    return tl.load(lines + 16 * sender + F.COUNT, mask=sender < F.R, other=0)


@triton.jit
def give_credit(s: Launch, sequence: tl.tensor, F: tl.constexpr) -> None:
    _release(s, _credits_offset(s, sequence, F) + s.rank * F.LINE_BYTES, sequence, F)


@triton.jit
def arrive(s: Launch, F: tl.constexpr) -> None:
    """The first half of a barrier, in one program."""
    number = tl.atomic_add(pointer(s.control, tl.int64) + F.MEETINGS, 1, sem="relaxed") + 1
    if F.has_staging:
        remote.fence()  # a credit that arrived after the barrier would land on lines that were zeroed
    if not has_failed(s, F):
        _release(s, s.control - s.base + (1 + s.rank) * F.LINE_BYTES, number, F)


@triton.jit
def await_arrivals(s: Launch, F: tl.constexpr) -> None:
    number = tl.load(pointer(s.control, tl.int64) + F.MEETINGS)
    _acquire(s, s.control - s.base + F.LINE_BYTES, number, tl.zeros((), tl.int64), F)
