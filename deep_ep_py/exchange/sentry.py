"""Tells waiting GPU kernels which ranks are gone. The host is not in a call then, so a thread has to."""

import threading

from deep_ep_py.kernels.interface import Report
from deep_ep_py.links.presence import Presence

_PERIOD_SECS = 0.1


class Sentry:
    def __init__(self, presence: Presence, report: memoryview, num_ranks: int) -> None:
        self._stopped = threading.Event()
        gone_words = report[Report.MISSING + num_ranks :][:num_ranks]
        self._thread = threading.Thread(target=self._watch, args=(presence, gone_words), name="deep_ep_py", daemon=True)
        self._thread.start()

    def _watch(self, presence: Presence, gone_words: memoryview) -> None:
        while not self._stopped.wait(_PERIOD_SECS):
            for rank in range(len(gone_words)):
                gone_words[rank] = presence.resets_to_return(rank)

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:  # the garbage collector can run on any thread
            self._thread.join()
