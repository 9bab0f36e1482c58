"""A buffer's placements, and how ranks that have missed a change catch up.

Whatever happens, a rank knows what its own slots hold. So the true placement is every rank's own part of its copy.
"""

import weakref

from deep_ep_py.errors import MismatchError
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.exchange.session import Session
from deep_ep_py.experts import agreement
from deep_ep_py.experts.placement import EMPTY, Placement, parse_slots
from deep_ep_py.layout import MAX_EXPERTS, MAX_ROWS


class Registry:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._placements: weakref.WeakValueDictionary[int, Placement] = weakref.WeakValueDictionary()
        self.count = 0

    def add(self, placement: Placement) -> None:
        self._placements[self.count] = placement
        self.count += 1

    def sync_all(self, call: str) -> None:
        agreement.run_together(self._session, call, self._sync_all)

    def sync(self, placement: Placement | None) -> None:
        """A rank that has no such placement, or is masked, counts as holding nothing."""
        session, sizes = self._session, [] if placement is None else list(map(len, placement.by_rank))
        kind = 0 if placement is None else agreement.digest_of((placement.layer, placement.num_experts, sizes))
        kinds = agreement.gather(session, [kind, max(sizes, default=1)])
        if len({theirs for theirs, _ in kinds.values()} - {0}) > 1:
            raise agreement.Refused(MismatchError("sync_placement: the ranks passed different layers' placements."))
        most = check_int("A rank's number of slots", max(size for _, size in kinds.values()), 1, MAX_EXPERTS)
        mine = () if placement is None else placement.local_experts
        held = agreement.gather(session, [*mine, *[EMPTY] * (most - len(mine))])
        if placement is not None:
            rows = [held.get(rank, [EMPTY] * size)[:size] for rank, size in enumerate(sizes)]
            placement.assign(parse_slots(rows, placement.num_experts, session.num_ranks, sizes))

    def _sync_all(self) -> None:
        state = sorted((number, each.by_rank, each.doubt) for number, each in self._placements.items())
        is_unsure = any(doubt for *_, doubt in state)
        rows = agreement.gather(self._session, [self.count, int(is_unsure), agreement.digest_of(state)]).values()
        if is_unsure or len(set(map(tuple, rows))) > 1:
            self.count = check_int("A rank's number of placements", max(count for count, *_ in rows), 0, MAX_ROWS)
            for number in range(self.count):
                self.sync(self._placements.get(number))
