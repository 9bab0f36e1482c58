"""The vote that ends a move. It is carried if every surviving rank has staged what it needs.

A rank that dies while it votes may reach some ranks and not others. So that they still decide alike, a dead rank's
vote is never needed.
"""

import time

import torch

from deep_ep_py.exchange.session import Session
from deep_ep_py.experts import agreement
from deep_ep_py.layout import Counter, Line

_POLL_SECS = 0.002


class Ballot:
    def __init__(self, session: Session) -> None:
        self._session, self._lane = session, agreement.dispatch_lane(session)
        self._sequence = self._word(self._lane.offset + self._lane.counters_offset, Counter.SENT) + 1

    def cast(self, is_ready: bool) -> bool:
        return all(vote for (vote,) in agreement.gather(self._session, [int(is_ready)]).values())

    def count_survivors(self) -> bool | None:
        """The result, once `cast` has failed for a lost rank. None if a rank neither votes nor stops in time.

        That happens only without `enable_shrink`, where a rank that is not ready has failed, and sends no vote. So the
        votes' lines tell enough, though the buffer takes no more calls.
        """
        session, watch = self._session, self._session.watch
        if session.layout.can_shrink:
            return None
        if not self._has_voted(session.rank):
            return False
        deadline = time.monotonic() + session.options.timeout_secs
        for rank in range(session.num_ranks):
            while not watch.is_gone(rank) and not self._has_voted(rank):
                if time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECS)
            notice = watch.presence.notice(rank)
            if not self._has_voted(rank) and notice is not None and notice.num_resets >= watch.num_resets:
                return False
        return True

    def _has_voted(self, rank: int) -> bool:
        return self._word(self._lane.line_offset(self._sequence, rank), Line.SEQUENCE) >= self._sequence

    def _word(self, offset: int, index: int) -> int:
        return int(self._session.link.memory[offset:].view(torch.int64)[index])
