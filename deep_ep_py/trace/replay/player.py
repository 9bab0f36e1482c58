"""Repeats a buffer's calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from deep_ep_py.buffer import Buffer
from deep_ep_py.elastic import ElasticBuffer
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.launch import world
from deep_ep_py.layout import MAX_EXPERTS, MAX_ROWS, MAX_TOPK
from deep_ep_py.trace.format import unpack_ids
from deep_ep_py.trace.reader import Record, Run, TraceError, blaming
from deep_ep_py.trace.replay import experts, high_throughput, low_latency
from deep_ep_py.trace.replay.samples import Routing
from deep_ep_py.trace.replay.stage import Stage
from deep_ep_py.trace.replay.steps import Call, Number, number_of, steps
from deep_ep_py.trace.replay.turn import Turn

_MAX_HANDLES = 4  # more would keep the buffer from recycling its memory, and so slow the calls that are being timed
_MAX_DISPATCHES = 1024
_MAX_DISPATCH_CHARS = 64 << 20
_MAX_HOOKS = 3
_MEETINGS = ("barrier", "clean_low_latency_buffer", "low_latency_clean_mask_buffer")


class _Dispatched(NamedTuple):
    routing: Routing
    handle: Any
    fields: Record


class Player:
    """Every rank reads every log, so all decide alike. A rank with no record of a call takes part with no tokens."""

    def __init__(self, stage: Stage, run: Run, about: dict[str, Any]) -> None:
        self._stage, self._run = stage, run
        keywords: dict[str, Any] = {"device": stage.device, "options": stage.settings.options}
        self._buffer: Any
        if "num_bytes" in about:
            most = about["num_max_tokens_per_rank"]
            self._buffer = ElasticBuffer(world(), about["num_bytes"], num_max_tokens_per_rank=most, **keywords)
        else:
            sizes = about["num_nvl_bytes"], about["num_rdma_bytes"]
            self._buffer = Buffer(world(), *sizes, enable_shrink=about.get("enable_shrink", False), **keywords)
        stage.links.update(link for rank, link in enumerate(self._buffer.stats()["links"]) if rank != stage.rank)
        # The ranks opened their logs together. Only on one host do their clocks tell how closely.
        is_one_host = len({series.host for series in run.series.values()}) == 1
        self._origins = {rank: series.unix_ns * is_one_host for rank, series in run.series.items()}
        self._dispatches: dict[Number, Call] = {}
        self._dispatch_chars = 0
        self._handles: dict[Number, _Dispatched] = {}
        self._hooks: dict[Number, Turn] = {}

    def play(self, on_read: Callable[[int], object]) -> None:
        with self._buffer:
            for step in steps(self._run, self._stage.problems, on_read):
                if isinstance(step, Call):
                    with _blaming(step.records.get(self._stage.rank, step.any)):
                        self._play_call(step)
                else:
                    with _blaming(step[1]):
                        self._play_own(*step)
            self._run_hooks(0)

    def _play_own(self, rank: int, record: Record) -> None:
        stage, op = self._stage, record["op"]
        if rank != stage.rank or op in ("state", "dropped"):
            return
        if record["outcome"] != "ok":
            stage.left_out[f"{op} that ended as {record['outcome']}"] += 1
        elif op != "hook":
            stage.left_out[op] += 1
        elif "of" in record and (turn := self._hooks.pop(number_of(record["of"]), None)):
            stage.await_turn(self._origins[rank] + record["start_ns"])
            turn.run_hook(record)

    def _play_call(self, call: Call) -> None:
        stage, op = self._stage, call.any["op"]
        if other := next((record for record in call.records.values() if record["op"] != op), None):
            raise TraceError(f"{other['at']}: the call is {other['op']}, but {op} in {call.any['at']}.")
        if outcome := next((each["outcome"] for each in call.records.values() if each["outcome"] != "ok"), None):
            stage.left_out[f"{op} that ended as {outcome}"] += stage.rank in call.records
            return
        turn = self._turn(call, is_timed=True)
        if op in _MEETINGS:
            self._run_hooks(0)
            if op == "low_latency_clean_mask_buffer":
                self._handles.clear()
            turn.run(getattr(self._buffer, op), *[0, 0, 0] * (op == "clean_low_latency_buffer"))
        elif op in ("place_experts", "exchange_experts"):
            (experts.place if op == "place_experts" else experts.exchange)(turn)
        elif op == "low_latency_dispatch" or (op == "dispatch" and not call.any.get("repeat")):
            self._remember(call)
            self._dispatch(call, turn)
        elif op not in ("low_latency_combine", "dispatch", "combine"):
            stage.left_out[op] += stage.rank in call.records
            return
        elif (origin := self._origin(call)) is None:
            stage.left_out[f"{op} whose dispatch is not in the log"] += stage.rank in call.records
            return
        elif op == "low_latency_combine":
            low_latency.combine(turn, *origin)
        else:
            (high_throughput.repeat if op == "dispatch" else high_throughput.combine)(turn, *origin)
        if stage.rank not in call.records:
            stage.stand_ins += 1
        if turn.hook is not None:
            self._hooks[call.number] = turn
            self._run_hooks(_MAX_HOOKS)

    def _turn(self, call: Call, is_timed: bool) -> Turn:
        rank = self._stage.rank
        starts = {rank: self._origins[rank] + record["start_ns"] for rank, record in call.records.items()}
        fields = call.records.get(rank)
        if fields is None:
            fields = {name: value for name, value in call.any.items() if name != "ids"}
            if "worst_tokens" in fields:
                most = max(max(record["tokens"], record["worst_tokens"]) for record in call.records.values())
                fields["worst_tokens"] = self._stage.num_ranks * most
        times = (min(starts.values()), starts.get(rank, min(starts.values()))) if is_timed else None
        return Turn(self._stage, self._buffer, fields, call.number[1], times, rank in call.records)

    def _dispatch(self, call: Call, turn: Turn) -> _Dispatched:
        num_topk = check_int("topk", call.any["topk"], 1, MAX_TOPK)
        num_experts = check_int("experts", call.any["experts"], 1, MAX_EXPERTS)
        ids = [np.empty((0, num_topk), np.int64)] * self._stage.num_ranks
        for rank, record in call.records.items():
            with _blaming(record):
                num_tokens = check_int("tokens", record["tokens"], 0, MAX_ROWS)
                ids[rank] = unpack_ids(record["ids"], num_tokens, num_topk, num_experts)
        routing = Routing(ids, num_experts, self._stage.rank, call.number[1])
        while len(self._handles) >= _MAX_HANDLES:
            del self._handles[next(iter(self._handles))]
        kind = low_latency if turn.fields["op"] == "low_latency_dispatch" else high_throughput
        done = self._handles[call.number] = _Dispatched(routing, kind.dispatch(turn, routing), turn.fields)
        return done

    def _origin(self, call: Call) -> _Dispatched | None:
        """The dispatch that `call` goes on from. If its handle is gone, it is made again."""
        of = next((number_of(record["of"]) for record in call.records.values() if "of" in record), None)
        if of in self._hooks:
            self._hooks.pop(of).run_hook(None)
        if of in self._handles:
            return self._handles[of]
        if of in self._dispatches:
            origin = self._dispatches[of]
        elif of is None and call.any["op"] != "low_latency_combine":
            origin = Call(call.number, {rank: {**each, "op": "dispatch"} for rank, each in call.records.items()})
        else:
            return None
        turn = self._turn(origin, is_timed=False)
        done = self._dispatch(origin, turn)
        turn.run_hook(None)
        return done

    def _remember(self, call: Call) -> None:
        self._dispatches[call.number] = call
        self._dispatch_chars += _chars(call)
        while len(self._dispatches) > _MAX_DISPATCHES or self._dispatch_chars > _MAX_DISPATCH_CHARS:
            self._dispatch_chars -= _chars(self._dispatches.pop(next(iter(self._dispatches))))

    def _run_hooks(self, num_to_leave: int) -> None:
        """The model never ran these, or not yet, but their results are still to be checked."""
        while len(self._hooks) > num_to_leave:
            self._hooks.pop(next(iter(self._hooks))).run_hook(None)


def play(stage: Stage, on_read: Callable[[int], object], run: Run) -> None:
    with blaming(run.first.start, "build the recorded buffer"):
        player = Player(stage, run, run.first.state["buffer"])
    player.play(on_read)


def _blaming(record: Record) -> AbstractContextManager:
    return blaming(record["at"], f"repeat this {record['op']}")


def _chars(call: Call) -> int:
    return sum(len(record.get("ids", "")) for record in call.records.values())
