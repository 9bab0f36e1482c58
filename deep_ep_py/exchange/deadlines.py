"""How long each rank may keep this one waiting."""

import time

from deep_ep_py.links.presence import Position, Presence

_LONGEST_GAP_SECS = 0.5


class Heartbeats:
    def __init__(self, presence: Presence) -> None:
        self._presence = presence
        self._seen = [presence.heartbeat(rank)[0] for rank in range(presence.num_ranks)]

    def listen(self, rank: int, position: Position) -> tuple[bool, bool]:
        """Whether `rank` has been waiting since the last look, and whether at a point before `position`.

        If so, it is slow through no fault of its own.
        """
        heartbeat, their_position = self._presence.heartbeat(rank)
        is_waiting, self._seen[rank] = heartbeat != self._seen[rank], heartbeat
        return is_waiting, is_waiting and their_position < position


class Deadlines:
    """For one wait."""

    def __init__(self, presence: Presence, timeout_secs: float) -> None:
        self._presence, self._timeout_secs, self._heartbeats = presence, timeout_secs, Heartbeats(presence)
        self._waited_secs, self._silent_secs = [0.0] * presence.num_ranks, [0.0] * presence.num_ranks
        self._last_look = time.monotonic()

    def overdue(self, missing: list[int], position: Position) -> list[int]:
        """Those of `missing` whose time is up."""
        self._presence.beat(position)
        # A long gap between looks means that this process was suspended, most likely along with its peers.
        gap_secs, self._last_look = min(time.monotonic() - self._last_look, _LONGEST_GAP_SECS), time.monotonic()
        for rank in missing:
            is_waiting, is_excused = self._heartbeats.listen(rank, position)
            self._waited_secs[rank] = 0 if is_excused else self._waited_secs[rank] + gap_secs
            self._silent_secs[rank] = 0 if is_waiting else self._silent_secs[rank] + gap_secs
        return [rank for rank in missing if self._waited_secs[rank] > self._timeout_secs]

    def likeliest(self, ranks: list[int]) -> list[int]:
        """Where some of `ranks` give no sign of life, the others may only be waiting for them too."""
        return [rank for rank in ranks if self._silent_secs[rank] > self._timeout_secs / 2] or ranks
