"""Waiting for other ranks: deadlines, heartbeats and masks. No program waits for one that has not started."""

import triton
import triton.language as tl

from deep_ep_py.kernels.triton.peers import is_in, mask_words
from deep_ep_py.kernels.triton.primitives import clock_ns, flag, load_acquire, pause, pointer
from deep_ep_py.kernels.triton.reports import fail, has_failed, is_first_to_set, report
from deep_ep_py.kernels.triton.spec import Launch

_PATIENCE_NS = tl.constexpr(100_000)  # only a longer wait talks to the host, which is slow
_LONGEST_GAP_NS = tl.constexpr(500_000_000)  # a longer one between looks means that this rank was suspended

# The state of a rank that is waited for. A wait goes on while the highest of them is AWAITED.
_ARRIVED = tl.constexpr(0)
_AWAITED = tl.constexpr(1)
_GIVEN_UP = tl.constexpr(2)
_EVICTED = tl.constexpr(3)
_FAILED = tl.constexpr(4)


@triton.jit
def acquire(
    s: Launch, WAIT: tl.constexpr, first: tl.tensor, value: tl.tensor, stats: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Waits until each rank's word, one line after another from `first`, has reached `value`. False if it fails."""
    ranks = tl.arange(0, F.WIDE)
    words = pointer(first + ranks * F.LINE_BYTES, tl.int64)
    if F.can_shrink:
        # Programs would disagree on a rank that comes just at its deadline, so the first decides for all.
        control = pointer(s.control, tl.int64)
        is_shared = tl.num_programs(0) > 1
        if tl.atomic_add(control + F.ENTERED, is_shared.to(tl.int64), sem="relaxed") == 0:
            _wait(s, WAIT, words, value, is_in(s, F.EVERYONE, ranks, F), stats, True, F)
            tl.debug_barrier()
            tl.atomic_xchg(control + F.IS_DECIDED, is_shared.to(tl.int64), sem="release")
        else:
            while tl.atomic_add(control + F.IS_DECIDED, 0, sem="acquire") == 0:
                pause()
        tl.debug_barrier()
        is_ready = not has_failed(s, F)
    else:
        is_awaited = is_in(s, F.DIRECT if WAIT == F.NEIGHBOURS else F.EVERYONE, ranks, F)
        is_ready = _wait(s, WAIT, words, value, is_awaited, stats, tl.program_id(0) == 0, F)
    return is_ready


@triton.jit
def _wait(
    s: Launch,
    WAIT: tl.constexpr,
    words: tl.tensor,
    value: tl.tensor,
    is_awaited: tl.tensor,
    stats: tl.tensor,
    is_counted: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """Threads see different clocks and words. The vectors are as wide as the program, so each maximum is taken over
    all its threads, and they all leave the loop together.
    """
    ranks, control, host = tl.arange(0, F.WIDE), pointer(s.control, tl.int64), pointer(s.report, tl.int64)
    columns = host + F.COLUMNS + ranks
    resets, start = tl.load(control + F.RESETS), clock_ns()
    position = tl.where(ranks == 0, resets, 3 * tl.load(control + F.SENDS) + WAIT)
    last, waited = start, tl.zeros([F.WIDE], tl.int64)
    charged, excuses, states = waited, waited, is_awaited.to(tl.int32)
    state = tl.full((), _AWAITED, tl.int32)
    while state == _AWAITED:
        now = clock_ns()
        is_long = flag(now - start > _PATIENCE_NS)
        tl.store(host + F.POSITION + ranks, tl.where(ranks == 2, now, position), mask=(ranks < 3) & is_long)
        # A rank may do its part and then leave, so its line is read after its GONE word.
        is_late = (states == _AWAITED) & is_long
        is_gone = tl.load(columns + F.GONE * F.R, mask=is_late, other=0, volatile=True) > resets
        excuse = tl.load(columns + F.EXCUSES * F.R, mask=is_late, other=0, volatile=True)
        charged = tl.where(excuse != excuses, 0, charged + tl.minimum(now - last, _LONGEST_GAP_NS))
        last, excuses = now, excuse
        failed = tl.load(control + F.FAILED, volatile=True)
        is_missing = (states == _AWAITED) & (load_acquire(words, states == _AWAITED) < value)
        waited = tl.where(is_missing, now - start, waited)
        states = tl.where(states == _AWAITED, _ARRIVED, states)
        states = tl.where(is_missing, tl.where(is_gone | (charged > s.timeout_ns), _GIVEN_UP, _AWAITED), states)
        worst = states
        if F.can_shrink:
            is_out = tl.load(host + F.IS_EVICTED + 0 * ranks, mask=is_late & is_missing, other=0, volatile=True) != 0
            worst = tl.where(is_out, _EVICTED, tl.where(states == _GIVEN_UP, _ARRIVED, states))
        state = tl.max(tl.where(failed != 0, _FAILED, worst))
        if state == _AWAITED:
            pause()
    tl.debug_barrier()  # each acquiring thread vouches for the others

    is_lost = states == _GIVEN_UP
    if F.can_shrink:
        tl.store(mask_words(s, F) + ranks, 1, mask=is_lost & flag(state == _ARRIVED))
        tl.store(columns + F.MASKED * F.R, 1, mask=is_lost & flag(state == _ARRIVED))
        if state == _EVICTED:
            fail(s, F.EVICTED, 0, 0, F)
    elif state == _GIVEN_UP:  # noqa: SIM102 (Triton's `and` would run both sides)
        if is_first_to_set(s, F.FAILED):
            tl.store(columns + F.MISSING * F.R, is_lost.to(tl.int64), mask=ranks < F.R)
            report(s, F.FAULT, F.DEADLINE, 0, 0, 0, F)
    has_waited = (waited > 0) & flag(is_counted)
    totals = columns + F.WAITED_NS * F.R
    tl.store(totals, tl.load(totals, mask=has_waited, other=0, volatile=True) + waited, mask=has_waited)
    tl.atomic_add(pointer(stats, tl.int64) + ranks, waited, mask=has_waited & flag(stats != 0), sem="relaxed")
    return state == _ARRIVED
