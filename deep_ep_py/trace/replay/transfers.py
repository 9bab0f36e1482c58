"""Repeats the KV transfers in one job's log, with a second job in place of all its peers."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.kv.groups import MAX_TOKENS
from deep_ep_py.layout import MAX_BUFFER_BYTES
from deep_ep_py.trace.reader import Problems, Record, Run, blaming
from deep_ep_py.trace.replay.handoff import Group, Region, Side
from deep_ep_py.trace.replay.stage import Stage

SENDS, RECEIVES = ("kv_offer", "kv_push"), ("kv_pull", "kv_reserve")
_WINDOW = 4096  # how far apart two logs may have the same transfer
_MAX_USED_BYTES = 1 << 30  # of a cache group, unless one transfer needs more


class Pairing(NamedTuple):
    """A job's transfers in one direction. Where both sides have a log, the receiver's leads."""

    run: Run
    ops: tuple[str, str]
    partner: Run
    """Whose cache the second job copies: the first peer's that has a log, or else the job's own."""
    peers: dict[str, Run]

    @property
    def sizes(self) -> tuple[int, int]:
        sender, receiver = (self.run, self.partner) if self.ops == SENDS else (self.partner, self.run)
        return sender.num_ranks, receiver.num_ranks

    def leads(self, record: Record) -> bool:
        return record["op"] in self.ops and (self.ops == RECEIVES or str(record.get("peer")) not in self.peers)


def pairings(run: Run, runs: list[Run]) -> Iterator[Pairing]:
    peers = {each.job: each for each in runs if each.job}
    for ops in (RECEIVES, SENDS):
        pairing = Pairing(run, ops, run, peers)
        done = (record for record in run.first.records(Problems()) if record.get("outcome") == "ok")
        if first := next(filter(pairing.leads, done), None):
            yield pairing._replace(partner=peers.get(str(first.get("peer")), run))


def play(stage: Stage, on_read: Callable[[int], object], pairing: Pairing) -> None:
    run, partner = pairing.run, pairing.partner
    is_recorded_side = (stage.rank < pairing.sizes[0]) == (pairing.ops == SENDS)
    is_timed = stage.rank == (0 if pairing.ops == SENDS else pairing.sizes[0])
    with blaming(run.first.start, "build the recorded cache"):
        ours, theirs = _groups_of(run, partner), _groups_of(partner, run)
        stage.check_memory(sum(pairing.sizes) * sum(_num_used(group) * group.block_bytes for group in ours))
        side = Side(stage, pairing.sizes, ours if is_recorded_side else theirs)
    others = _OtherEnds(pairing)
    for record in filter(pairing.leads, run.first.records(stage.problems, on_read)):
        op = record["op"]
        if record.get("outcome") != "ok":
            stage.left_out[f"{op} that ended as {record.get('outcome')}"] += is_timed
            continue
        with blaming(record["at"], f"repeat this {op}"):
            own = _tables(record, ours)
            other = others.find(record)
            tables = own, _tables(other, theirs) if other else _stand_in(record, own, ours)
            mine = [
                _fold(*pair)
                for pair in zip(tables[not is_recorded_side], ours if is_recorded_side else theirs, strict=True)
            ]
            moves = [np.flatnonzero((here >= 0) & (there >= 0)) for here, there in zip(*tables, strict=True)]
            parts = [(group, mine[group][at], at + 3 * record["n"]) for group, at in enumerate(moves)]
            for part in parts if side.is_sender else ():
                side.fill(*part)
            num_tokens = check_int("num_tokens", record["num_tokens"], 0, MAX_TOKENS)
            is_pull = op in ("kv_offer", "kv_pull")
            ns, num_bytes = side.hand_over([ids.tolist() for ids in mine], num_tokens, is_pull, record["start_ns"])
        if is_timed:
            stage.add_time(op, {**record, "bytes": num_bytes}, ns)
        if not side.is_sender and stage.settings.is_checked:
            stage.check(record["at"], op, blocks=all(side.holds(*part) for part in parts))
    side.close()


class _OtherEnds:
    """Finds a transfer in its peer's log. Both logs are in the order in which transfers ended."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._streams: dict[str, tuple[Iterator[Record], dict[str, Record]]] = {}

    def find(self, record: Record) -> Record | None:
        peer, job = str(record.get("peer")), self._pairing.run.job
        if peer not in self._pairing.peers:
            return None
        if peer not in self._streams:
            records = self._pairing.peers[peer].first.records(Problems())
            self._streams[peer] = (each for each in records if each.get("peer") == job and each["op"] in SENDS), {}
        (stream, window), key = self._streams[peer], str(record["transfer"])
        while key not in window and len(window) < _WINDOW and (other := next(stream, None)):
            window[str(other.get("transfer"))] = other
        if key not in window and len(window) == _WINDOW:
            del window[next(iter(window))]
        return window.pop(key, None)


def _groups_of(run: Run, other: Run) -> list[Group]:
    """Where ranks outnumber heads, the side with fewer ranks tells how many heads there are."""
    groups = []
    for group, theirs in zip(*(each.first.state["kv_cache"]["groups"] for each in (run, other)), strict=True):
        regions = []
        for (layer, dtype, shape), (_, _, their_shape) in zip(group["tensors"], theirs["tensors"], strict=True):
            shape = tuple(check_int("A size of a block", size, 1, MAX_BUFFER_BYTES) for size in shape)
            num_heads = min(shape[1] * run.num_ranks, their_shape[1] * other.num_ranks) if len(shape) == 3 else None
            regions.append(Region(layer, _itemsize(dtype), shape, num_heads))
        num_blocks = check_int("num_blocks", group["num_blocks"], 1, MAX_BUFFER_BYTES)
        groups.append(Group(group["block_tokens"], group["window"], num_blocks, regions))
    return groups


def _itemsize(name: Any) -> int:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype.itemsize


def _tables(record: Record, groups: list[Group]) -> list[np.ndarray]:
    return [np.array(ids, np.int64).reshape(-1) for ids, _ in zip(record["blocks"], groups, strict=True)]


def _stand_in(record: Record, own: list[np.ndarray], groups: list[Group]) -> list[np.ndarray]:
    """Blocks for a side with no log. If fewer bytes moved than were offered, it held that share of the prompt."""
    offered = sum(int((ids >= 0).sum()) * group.block_bytes for ids, group in zip(own, groups, strict=True))
    held = max(0.0, 1 - record.get("bytes", offered) / offered) if offered else 0
    return [np.where(np.arange(len(ids)) < round(held * len(ids)), -1, np.arange(len(ids))) for ids in own]


def _num_used(group: Group) -> int:
    return min(group.num_blocks, max(1, _MAX_USED_BYTES // group.block_bytes))


def _fold(ids: np.ndarray, group: Group) -> np.ndarray:
    """The recorded ids; or, where a long replay would fill a cache larger than this host, others in the same order."""
    real = np.unique(ids[ids >= 0])
    if len(real) == np.count_nonzero(ids >= 0) and real.max(initial=0) < _num_used(group):
        return ids
    is_real = ids >= 0
    room = max(_num_used(group), int(is_real.sum()))
    folded = np.full_like(ids, -1)
    folded[is_real] = (real[0] + ids[is_real].argsort(kind="stable").argsort()) % room
    return folded
