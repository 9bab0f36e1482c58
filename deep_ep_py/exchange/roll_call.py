"""Finds out which ranks take part after a mask reset.

It goes through the status pages, as a rank that was masked has lost count of the others' barriers.
"""

import time

from deep_ep_py.errors import EvictedError
from deep_ep_py.exchange.deadlines import Deadlines
from deep_ep_py.layout import GENERATION
from deep_ep_py.links.presence import Presence, State

_PERIOD_SECS = 0.002


def call_the_roll(call: str, presence: Presence, timeout_secs: float) -> tuple[int, list[int]]:
    """Begins the next generation. Returns its number, and the ranks that are dead or did not come in time."""
    try:
        generation, absent = _await_ranks(call, presence, timeout_secs)
    except BaseException:
        presence.answer(0)
        raise
    presence.begin(generation, absent)
    return generation, absent


def _await_ranks(call: str, presence: Presence, timeout_secs: float) -> tuple[int, list[int]]:
    ranks, me = range(presence.num_ranks), presence.rank
    deadlines, generation, start = Deadlines(presence, timeout_secs), 0, time.monotonic()
    while True:
        leader = max(ranks, key=presence.generation)
        if (latest := presence.generation(leader)) >= generation:
            if latest == generation > 0 and not presence.mask_of(leader)[me]:  # it has decided already
                return generation, presence.mask_of(leader).nonzero()[0].tolist()
            presence.answer(generation := latest + 1)
        absent = [rank for rank in ranks if presence.roll_call(rank) < generation]
        alive = [rank for rank in absent if presence.state(rank) == State.PRESENT]
        overdue = deadlines.overdue(alive, (generation * GENERATION, -1))
        # An evicted rank masks nobody. The others may come one deadline later, and then wait as long again.
        if alive and (evictor := presence.evictor()) is not None:
            if time.monotonic() - start > 2 * timeout_secs:
                raise EvictedError(
                    f"{call}: rank {me} is still masked by rank {evictor}, as rank {alive[0]} did not make this call "
                    f"within {2 * timeout_secs} s. Call it again when the others do.",
                    me,
                )
        elif overdue == alive:
            return generation, absent
        time.sleep(_PERIOD_SECS)
