"""Stands between waiting GPU kernels and the other ranks' status pages. The host is not in a call then."""

import threading

from deep_ep_py.exchange.deadlines import Heartbeats
from deep_ep_py.kernels.interface import Column, Report
from deep_ep_py.links.presence import Presence

_PERIOD_SECS = 0.1


class Sentry:
    def __init__(self, presence: Presence, report: memoryview, columns: list[memoryview]) -> None:
        self._stopped = threading.Event()
        args = presence, report, columns
        self._thread = threading.Thread(target=self._watch, args=args, name="deep_ep_py", daemon=True)
        self._thread.start()

    def _watch(self, presence: Presence, report: memoryview, columns: list[memoryview]) -> None:
        heartbeats, last_beat, ranks = Heartbeats(presence), report[Report.HEARTBEAT], range(presence.num_ranks)
        is_last = False
        while not is_last:
            is_last = self._stopped.wait(_PERIOD_SECS)
            # A rank may evict this one and then leave, so the kernel learns of the first before the second.
            gone = [presence.resets_to_return(rank) for rank in ranks]
            report[Report.IS_EVICTED] = presence.evictor() is not None
            for rank in ranks:
                columns[Column.GONE][rank] = gone[rank]
            if not report[Report.IS_EVICTED]:
                presence.evict([rank for rank in ranks if columns[Column.MASKED][rank]])
            if last_beat != (last_beat := report[Report.HEARTBEAT]):
                presence.beat(position := (report[Report.POSITION], report[Report.POSITION + 1]))
                for rank in ranks:
                    columns[Column.EXCUSES][rank] += heartbeats.listen(rank, position)[1]

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:  # the garbage collector can run on any thread
            self._thread.join()
