"""One rank's part in one repeated call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deep_ep_py.exchange.checks import ID_DTYPES, check_int
from deep_ep_py.layout import DTYPES, MAX_HIDDEN
from deep_ep_py.trace.reader import Record
from deep_ep_py.trace.replay import samples
from deep_ep_py.trace.replay.stage import Stage

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


@dataclass
class Turn:
    stage: Stage
    buffer: Any
    fields: Record
    """This rank's record, or if it has none, another's."""
    seed: int
    starts_ns: tuple[int, int] | None
    """When the first rank began, and when this one did. None for a call that the log does not have here."""
    is_own: bool
    hook: Callable[[], None] | None = None
    _check: Callable[[], dict[str, bool]] | None = None

    def run(self, call: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        if self.starts_ns is None:
            return self.stage.time("", None, lambda: call(*args, **keywords))
        self.stage.line_up(self.starts_ns[0])
        self.stage.await_turn(self.starts_ns[1])
        return self.stage.time(self.fields["op"], self.fields if self.is_own else None, lambda: call(*args, **keywords))

    def then_check(self, check: Callable[[], dict[str, bool]], hook: Callable[[], None] | None = None) -> None:
        """Checks the result now, or after its hook."""
        self._check, self.hook = check if self.stage.settings.is_checked and self.starts_ns else None, hook
        if hook is None:
            self.run_hook(None)

    def run_hook(self, record: Record | None) -> None:
        if self.hook is not None:
            self.stage.time("hook", record, self.hook)
        if self._check is not None:
            self.stage.check(self.fields["at"], self.fields["op"], **self._check())
        self.hook = self._check = None

    def flag(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def table(self, width: str = "hidden", dtype: str = "dtype") -> Tensor:
        """The table of samples whose shape those fields give."""
        if self.fields[dtype] not in _DTYPES:
            raise ValueError(f"{dtype} is {self.fields[dtype]!r}, but must be one of {', '.join(_DTYPES)}.")
        size = check_int(width, self.fields[width], 1, MAX_HIDDEN)
        return samples.table(size, _DTYPES[self.fields[dtype]], self.stage.device)

    def ids(self, ids: np.ndarray, dispatch: Record) -> Tensor:
        return samples.indices(ids, self.stage.device).to(ID_DTYPES[dispatch.get("id_dtype") == "int32"])

    def floats(self, values: np.ndarray) -> Tensor:
        return samples.indices(values, self.stage.device).to(torch.float32)
