"""Small collective steps over the buffer itself, which also work when the process group has lost a rank."""

import hashlib
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from deep_ep_py.errors import ExchangeError, MismatchError, RankLostError
from deep_ep_py.exchange.high_throughput import DispatchMode
from deep_ep_py.exchange.session import Session
from deep_ep_py.kernels.interface import Report
from deep_ep_py.layout import LaneLayout

Result = TypeVar("Result")
_NUM_TERMS = 5  # the most that any call compares


class Refused(Exception):
    """Carries an error out of `Session.run`, when all ranks have stopped at the same point and the buffer is sound."""


def run_together(session: Session, call: str, body: Callable[..., Result], *args: Any) -> Result:
    """No other thread's call comes between the steps of `body`."""

    def guarded() -> tuple[Any, Exception | None]:
        session.device.check_host_wait()
        try:
            return body(*args), None
        except Refused as refused:
            return None, refused.args[0]

    (result, error), _ = session.run(call, guarded)
    if error is not None:
        raise error
    return result


def dispatch_lane(session: Session) -> LaneLayout:
    """The lane that high-throughput calls use."""
    return session.layout.lanes[bool(session.layout.high_throughput.num_bytes)]


def masked_ranks(session: Session) -> set[int]:
    """As of the end of the work queued so far, whose failure it raises."""
    session.device.synchronize()
    if session.watch.report[Report.FAULT]:
        session.watch.raise_reported()
    return {rank for rank, word in enumerate(session.mask.tolist() if session.layout.can_shrink else ()) if word}


def gather(session: Session, words: Sequence[int]) -> dict[int, list[int]]:
    """The int64 `words` of each rank that is not masked. All must have equally many."""
    device, num_ranks = session.torch_device, session.num_ranks
    rows = torch.from_numpy(np.array(words, np.int64)[None].repeat(num_ranks, 0)).to(device)
    ranks = torch.from_numpy(np.arange(num_ranks)[:, None]).to(device)
    received, _, _, route = session.high_throughput.dispatch(rows, ranks, None, num_ranks, DispatchMode())
    assert isinstance(received, torch.Tensor)
    masked = masked_ranks(session)
    values, ends = received.tolist(), list(range(1, num_ranks + 1))
    if len(values) != num_ranks:
        ends = route.table(route.format.rank_ends_at, num_ranks).tolist()
    spans = enumerate(itertools.pairwise([0, *ends]))
    return {rank: values[start] for rank, (start, end) in spans if end > start and rank not in masked}


def call_roll(session: Session) -> Collection[int]:
    """The ranks that are there. A call makes every rank mask those that have died since the last."""
    return gather(session, [0]).keys() if session.layout.can_shrink else range(session.num_ranks)


def agree(session: Session, call: str, roll: Collection[int], check: Callable[[], tuple[Result, dict]]) -> Result:
    """Runs `check`, which returns a result and some terms by name. Unless all ranks' terms match, all refuse."""
    result, error = None, None
    terms: dict[str, object] = {}
    try:
        result, terms = check()
    except Exception as caught:  # the others must hear of it, or they would wait for their deadline
        error = caught
    terms = {"the call": call, **terms}
    digests = [*map(digest_of, terms.values()), *[0] * (_NUM_TERMS - len(terms))]
    mine = [error is not None, digest_of(sorted(roll)), *digests]
    everyone = gather(session, [int(word) for word in mine])
    if error is not None:
        raise Refused(error)
    if any(theirs[1] != mine[1] for theirs in everyone.values()):
        raise Refused(lost_midway(session, call, roll))
    for rank, (has_refused, _, *theirs) in everyone.items():
        if has_refused:
            raise Refused(MismatchError(f"{call}: rank {rank} refused its arguments, so nothing has changed.", rank))
        for (name, value), digest, their_digest in zip(terms.items(), digests, theirs, strict=False):
            if digest != their_digest:
                message = f"{call}: rank {rank} differs from rank {session.rank} in {name}, so nothing has changed."
                raise Refused(MismatchError(f"{message} Rank {session.rank} has {value!s:.200}.", rank))
    return result  # type: ignore[return-value]


def lost_midway(session: Session, call: str, roll: Collection[int]) -> ExchangeError:
    masked = masked_ranks(session)
    lost = min(masked.intersection(roll) or masked, default=None)
    who = "a rank" if lost is None else f"rank {lost}"
    return RankLostError(f"{call}: {who} was lost midway, so nothing has changed. The buffer works: call again.", lost)


def digest_of(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little", signed=True)
