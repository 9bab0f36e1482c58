"""Pages: who holds them, which are free, and which can be found by a key."""

import collections
import itertools
import math
import operator
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from deep_ep_py.devices import resolve_device
from deep_ep_py.errors import ExchangeTimeoutError
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.layout import MAX_BUFFER_BYTES, ceil_div
from deep_ep_py.links.segment import new_segment
from deep_ep_py.options import Options

MAX_PAGES = (1 << 31) - 1


class PoolFullError(ExchangeTimeoutError):
    """Not enough pages came free before the deadline."""


def check_secs(name: str, secs: float) -> float:
    if isinstance(secs, bool) or not isinstance(secs, int | float):
        raise TypeError(f"{name} is {secs!r}, but must be a number of seconds.")
    if not 0 <= secs <= 10**7:
        raise ValueError(f"{name} is {secs}, but must be from 0 to {10**7} seconds.")
    return secs


def shared_zeros(
    shape: Sequence[int], dtype: torch.dtype = torch.uint8, device: torch.device | str | int | None = None
) -> torch.Tensor:
    """A 2 MiB-aligned tensor that the other processes of this host can map, which is the fastest way to read it."""
    place = resolve_device(device)
    num_bytes = check_int("The tensor's bytes", math.prod(shape) * dtype.itemsize, 1, MAX_BUFFER_BYTES)
    if place.type == "cuda":
        from deep_ep_py.links import cuda_exports  # CPU builds of torch lack what it imports

        return cuda_exports.allocate(num_bytes, place).view(dtype).view(shape)
    return new_segment(num_bytes).view(dtype).view(shape)


class PageAllocator:
    """Hands out page numbers first in, first out, and counts references. Any thread may call it.

    A page that `publish` gave a key keeps it while free, until its turn comes to be handed out again.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = self.capacity = check_int("num_pages", num_pages, 1, MAX_PAGES)
        self._withheld: set[int] = set()
        # The queue of free pages starts with those that were never taken. They may be millions, so are not listed.
        self._unused = itertools.filterfalse(self._withheld.__contains__, range(num_pages))
        self._free: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._references: dict[int, int] = {}
        self._pins: collections.Counter[int] = collections.Counter()  # the references that are transfers'
        self._pages: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._changed = threading.Condition()
        self._waiting: collections.deque[object] = collections.deque()
        self._timeout_secs = Options.load().timeout_secs

    @property
    def num_free(self) -> int:
        return self.capacity - len(self._references)

    def take(self, count: int, timeout: float | None = None) -> list[int]:
        """All `count` pages or none. It waits for them up to `timeout` seconds, then raises PoolFullError."""
        self.check_room(check_int("count", count, 0, 1 << 62))
        return self.claim(lambda: [None] * count, timeout)[0]

    def claim(
        self, keys_wanted: Callable[[], Sequence[Hashable]], timeout: float | None
    ) -> tuple[list[int], list[bool]]:
        """A page for each key, and whether it holds that key's bytes already. A key of None asks for a fresh page.

        `keys_wanted` runs while no key can come or go. Callers are served in turn, so a large one is not starved.
        """
        secs = self._timeout_secs if timeout is None else check_secs("timeout", timeout)
        deadline, turn = time.monotonic() + secs, object()
        with self._changed:
            self._waiting.append(turn)
            try:
                while True:
                    found = [self._pages.get(key) for key in keys_wanted()]
                    self.check_room(len(found))
                    needed = sum(page is None or page in self._free for page in found)
                    if not needed or (self._waiting[0] is turn and needed <= self.num_free):
                        return self._hand_out(found), [page is not None for page in found]
                    if not self._changed.wait(deadline - time.monotonic()) or time.monotonic() > deadline:
                        raise PoolFullError(
                            f"{needed} pages were asked for, and {self.num_free} of {self.capacity} are free after "
                            f"{secs} s, with {self._waiting.index(turn)} callers ahead. Try later, or add pages."
                        )
            finally:
                self._waiting.remove(turn)
                self._changed.notify_all()

    def check_room(self, count: int) -> None:
        if count > self.capacity:
            raise ValueError(f"{count} pages were asked for, but the pool has {self.capacity} in all.")

    def retain(self, pages: Iterable[int]) -> None:
        """Adds a reference to each. It takes one more `free` to give them back."""
        with self._changed:
            pages = list(map(operator.index, pages))
            if unheld := [page for page in pages if page not in self._references]:
                raise ValueError(f"Page {unheld[0]} cannot be retained, as nobody has taken it.")
            for page in pages:
                self._references[page] += 1

    def pin(self, tables: list[list[int]]) -> list[int]:
        """Keeps those of the pages that were taken from here until `unpin`, whoever frees them. Returns them."""
        if not (references := self._references):
            return []
        with self._changed:
            pages = [page for table in tables for page in table if page in references]
            for page in pages:
                references[page] += 1
            self._pins.update(pages)
        return pages

    def free(self, pages: Iterable[int]) -> None:
        """Drops a reference to each. If any has none left to drop, it raises and changes nothing."""
        counts, references = collections.Counter(map(operator.index, pages)), self._references
        with self._changed:
            for page, count in counts.items():
                if references.get(page, 0) - self._pins[page] < count:
                    raise ValueError(f"Page {page} is freed twice, or was never taken.")
            for page in counts.elements():
                self._drop(page)
            self._changed.notify_all()

    def unpin(self, pages: list[int]) -> None:
        with self._changed:
            for page in reversed(pages):
                self._pins[page] -= 1
                self._drop(page)
            self._changed.notify_all()

    def publish(self, keyed_pages: Iterable[tuple[Hashable, int]]) -> None:
        """Makes taken pages visible by key, once their bytes are in place. A key keeps the first page that it got."""
        with self._changed:
            for key, page in keyed_pages:
                if page not in self._references:
                    raise ValueError(f"Page {page} cannot be published, as nobody has taken it.")
                if key is not None and key not in self._pages and page not in self._keys:
                    self._pages[key], self._keys[page] = page, key
            self._changed.notify_all()

    def holds(self, key: Hashable) -> bool:
        return key in self._pages

    def withhold(self, page: int) -> None:
        """Never hands out `page`, which is the null block."""
        with self._changed:
            if page in self._references or page in self._keys:
                raise ValueError(f"Page {page} cannot be the null block, as it is in use.")
            if 0 <= page < self.num_pages and page not in self._withheld:
                self._withheld.add(page)
                self._free.pop(page, None)
                self.capacity -= 1

    def _hand_out(self, found: list[int | None]) -> list[int]:
        for page in found:
            if page is not None:
                self._free.pop(page, None)
        pages = [self._evict() if page is None else page for page in found]
        for page in pages:
            self._references[page] = self._references.get(page, 0) + 1
        return pages

    def _drop(self, page: int) -> None:
        self._references[page] -= 1
        if not self._references[page]:
            del self._references[page]
            self._free[page] = None

    def _evict(self) -> int:
        page = next(self._unused, None)
        if page is None:
            page, _ = self._free.popitem(last=False)
        if page in self._keys:
            del self._pages[self._keys.pop(page)]
        return page


class PagePool(PageAllocator):
    """An allocator with the memory behind it. `num_bytes` is rounded up to whole pages.

    `memory` is uint8 [num_pages, page_bytes], zeroed and 2 MiB aligned.
    """

    def __init__(self, num_bytes: int, page_bytes: int, device: torch.device | str | int | None = None) -> None:
        self.page_bytes = check_int("page_bytes", page_bytes, 1, MAX_BUFFER_BYTES)
        num_pages = ceil_div(check_int("num_bytes", num_bytes, 1, MAX_BUFFER_BYTES), self.page_bytes)
        super().__init__(check_int("The number of pages", num_pages, 1, MAX_PAGES))
        self.memory = shared_zeros((num_pages, self.page_bytes), torch.uint8, device)

    def views(self, shapes: Iterable[Sequence[int]], dtype: torch.dtype = torch.uint8) -> list[torch.Tensor]:
        """A tensor [num_pages, *shape] for each shape, one after another in every page.

        Each call starts at the head of the page, so the groups of a hybrid model share the pool, a page to each block.
        """
        if self.page_bytes % dtype.itemsize:
            raise ValueError(f"page_bytes is {self.page_bytes}, which is not a whole number of {dtype}.")
        views: list[torch.Tensor] = []
        start = 0
        for shape in shapes:
            end = start + math.prod(shape) * dtype.itemsize
            if end > self.page_bytes:
                raise ValueError(f"The first {len(views) + 1} shapes take {end} bytes of a page of {self.page_bytes}.")
            views.append(self.memory[:, start:end].view(dtype).unflatten(1, tuple(shape)))
            start = end
        return views
