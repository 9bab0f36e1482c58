"""Records the calls that pass through a session. Without a recorder, nothing here is in their way."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable
from operator import sub
from time import monotonic_ns
from typing import Any

from torch import Tensor

from deep_ep_py.exchange.high_throughput import Route
from deep_ep_py.exchange.session import Session
from deep_ep_py.experts.placement import ByRank, Placement
from deep_ep_py.experts.routing import PlacedHandle
from deep_ep_py.trace import calls
from deep_ep_py.trace.format import members, pack_ids, pack_unchecked_ids
from deep_ep_py.trace.recorder import Recorder

_MAX_KINDS = 4096
_MAX_HANDLES = 8192
_RECORD_THEMSELVES = ("place_experts", "exchange_experts")
_MEMORY: Any = (ctypes.c_char * (1 << 62)).from_address(0)  # all of this process's, for `_raw` to slice

Note = tuple[tuple, bytes, Tensor | None, int]
"""A call's key, the members that link it to other calls, the ids to record, and E."""


class Tap:
    """Takes the place of the session's `run` and its resets.

    Ranks make the same calls, so they give each the same number: the resets so far, and the calls since.
    """

    def __init__(self, session: Session, recorder: Recorder) -> None:
        self._session = weakref.ref(session)  # which holds this
        self._run: Callable[..., Any] = type(session).run
        self._recorder, self._put, self._origin_ns = recorder, recorder.writer.put, recorder.writer.origin_ns
        self._totals = session.waited_ns.tolist
        self._waited = self._totals()
        self._num_resets = self._num_calls = 0
        self._templates: dict[bool, dict[tuple, bytes]] = {False: {}, True: {}}
        # Low-latency handles and receipts go by their id. One that is in use has not given its id to another.
        self._handles: dict[int, tuple[bytes, bytes | None, int]] = {}
        self._receipts: dict[int, bytes] = {}
        self._placements: dict[int, ByRank] = {}  # as last declared, by layer
        # A route's number is kept on its storage, as autograd hands back other tensors than it was given.
        self._mark = f"_deep_ep_{recorder.writer.series.run}"
        vars(session)["run"] = self.run
        for name in ("reset", "reset_mask"):
            vars(session)[name] = functools.partial(self._reset, getattr(type(session), name))

    def run(self, call: str, body: Callable, args: tuple = (), is_async: bool = False, after: tuple = ()) -> Any:
        start = monotonic_ns()
        packed = call, body, args, bool(is_async), start
        try:
            return self._run(self._session(), call, self._observe, packed, is_async, after)
        except BaseException as error:
            self._record_failure(call, args, start, error)
            raise

    def _reset(self, reset: Callable[[Session, str], None], call: str) -> None:
        session: Any = self._session()
        start = monotonic_ns()
        reset(session, call)
        self._num_resets = session.watch.num_resets  # a rank that was masked catches up here
        self._num_calls = 0
        self._recorder.record(call, start, "ok", call=[self._num_resets, 0])

    def _observe(self, call: str, body: Callable, args: tuple, is_async: bool, start: int) -> Any:
        """Runs under the session's lock, so records are in the order of the calls."""
        result = body(*args)
        end, before = monotonic_ns(), self._waited
        self._waited = after = self._totals()
        if note := NOTES.get(call):
            try:
                key, more, ids, num_experts = note(self, args, result)
                if ids is not None:
                    more = b'%b,"ids":"%b"' % (more, pack_ids(_raw(ids), ids.itemsize, num_experts))
                template = self._templates[is_async].get(key) or self._new_template(key, is_async)
                self._put(template % (start - self._origin_ns, end - start, *map(sub, after, before), more))
            except Exception as error:  # the call has worked, and the log must not undo that
                self._recorder.writer.drop(f"{call}: {error!r}")
        elif call in _RECORD_THEMSELVES:
            self._lend_fields(call, before)
        return result

    def _lend_fields(self, call: str, waited_before: list[int]) -> None:
        self._num_calls += 1
        waits = list(map(sub, self._totals(), waited_before))
        self._recorder.lent[call] = {"call": [self._num_resets, self._num_calls], "wait_ns": waits}

    def _new_template(self, key: tuple, is_async: bool) -> bytes:
        """It takes the start, the duration, R waits, and further members."""
        templates, fields = self._templates[is_async], calls.fields_of(key)
        if len(templates) >= _MAX_KINDS:
            templates.clear()
        waits = b",".join([b"%d"] * len(self._waited))
        times = b'"op":"%b","start_ns":%%d,"ns":%%d,"wait_ns":[%b]' % (fields.pop("op").encode(), waits)
        fields = {"outcome": "ok", **fields, **({"async": True} if is_async else {})}
        template = templates[key] = b"%b,%b%%b" % (times, members(fields))
        return template

    def _next_number(self) -> bytes:
        self._num_calls += 1
        return b"[%d,%d]" % (self._num_resets, self._num_calls)

    def _note_low_latency_dispatch(self, args: tuple, result: tuple) -> Note:
        number, handles, layer = self._next_number(), self._handles, b""
        if type(args[0]) is Placement:
            layer = self._note_placement(args[0])
            args = args[1], result[2].picks.ids, args[3], args[4], args[0].num_ids, *args[6:]
        ids = args[1]
        if len(handles) > _MAX_HANDLES:
            self._handles = handles = dict(list(handles.items())[_MAX_HANDLES // 2 :])
        handles.pop(id(result[2]), None)  # the newest goes last
        raw = _raw(ids) if ids.is_cpu else None
        handles[id(result[2])] = number, raw, args[4]
        if result[3] is not None:
            self._note_receipt(result[3], number)
        key = calls.low_latency_dispatch_key(args)
        if raw is None:
            return key, b',"call":' + number + layer, ids, args[4]
        more = b',"call":%b%b,"ids":"%b"' % (number, layer, pack_ids(raw, ids.itemsize, args[4]))
        return key, more, None, 0

    def _note_low_latency_combine(self, args: tuple, result: tuple) -> Note:
        number, ids, handle = self._next_number(), args[1], args[3]
        if type(handle) is PlacedHandle:
            ids, args = handle.picks.ids, (*args[:3], handle.inner, *args[4:])
        if result[1] is not None:
            self._note_receipt(result[1], number)
        key = calls.low_latency_combine_key(args)
        if (dispatch := self._handles.get(id(handle))) is None:
            return key, b',"call":' + number, None, 0
        of, their_ids, num_experts = dispatch
        if their_ids is not None and their_ids == _raw(ids):
            ids = None
        return key, b',"call":%b,"of":%b' % (number, of), ids, num_experts

    def _note_receipt(self, receipt: object, number: bytes) -> None:
        if len(self._receipts) > _MAX_HANDLES:
            self._receipts = {}
        self._receipts[id(receipt)] = b',"of":' + number

    def _note_hook(self, args: tuple, result: None) -> Note:
        return calls.HOOK, self._receipts.get(id(args[0]), b""), None, 0

    def _note_dispatch(self, args: tuple, result: Any) -> Note:
        if type(args[1]) is Route:
            return self._note_on_route(calls.dispatch_key(args), args[1])
        number, layer = self._next_number(), b""
        if type(args[0]) is Placement:  # ElasticBuffer's
            route, layer = result[0].route, self._note_placement(args[0])
            args = args[1], result[1].ids, args[3], args[0].num_ids, args[5]
        elif type(route := result[-1]) is not Route:  # Buffer's
            route = route.route
            if args[6] is not None:
                layer = self._note_placement(args[6])
                args = args[0], route.ids(), args[2], args[6].num_ids, args[5]
        setattr(route.sent.untyped_storage(), self._mark, number)
        key, ids = calls.dispatch_key(args), args[1]
        return key, b',"call":' + number + layer, calls.rank_ids(args[3]) if ids is None else ids, key[-1]

    def _note_placement(self, placement: Placement) -> bytes:
        """A dispatch's ids are those of the slots that its tokens went to. This says which experts were in them."""
        if self._placements.get(layer := placement.layer) is not placement.by_rank:
            self._placements[layer] = placement.by_rank
            self._recorder.declare(f"placement {layer}", num_experts=placement.num_experts, slots=placement.by_rank)
        return b',"layer":%d' % layer

    def _note_combine(self, args: tuple, result: tuple) -> Note:
        return self._note_on_route(calls.combine_key(args), args[1])

    def _note_on_route(self, key: tuple, route: Route) -> Note:
        if of := getattr(route.sent.untyped_storage(), self._mark, None):
            return key, b',"call":%b,"of":%b' % (self._next_number(), of), None, 0
        return (
            calls.routed_key(key, route),
            b',"call":' + self._next_number(),
            route.ids(),
            route.format.num_experts,
        )

    def _note_barrier(self, args: tuple, result: None) -> Note:
        return calls.BARRIER, b',"call":' + self._next_number(), None, 0

    def _record_failure(self, call: str, args: tuple, start: int, error: BaseException) -> None:
        before, self._waited = self._waited, self._totals()
        fields: dict[str, Any] = {"wait_ns": list(map(sub, self._waited, before))}
        if call in _RECORD_THEMSELVES:
            self._recorder.lent[call] = fields
            return
        with contextlib.suppress(Exception):  # the arguments may be anything
            args = args[type(args[0]) is Placement :]
            fields |= calls.fields_of(calls.KEYS[call](args))
            if (ids := args[1]).is_cpu and ids.shape == (fields["tokens"], fields["topk"]):
                fields["ids"] = pack_unchecked_ids(ids.long().numpy(), fields["experts"]).decode()
        fields["op"] = "hook" if NOTES.get(call) is Tap._note_hook else call
        self._recorder.record(start_ns=start, outcome=error, **fields)


NOTES: dict[str, Callable[[Tap, tuple, Any], Note]] = {
    "low_latency_dispatch": Tap._note_low_latency_dispatch,
    "low_latency_combine": Tap._note_low_latency_combine,
    "low_latency_dispatch's hook": Tap._note_hook,
    "low_latency_combine's hook": Tap._note_hook,
    "dispatch": Tap._note_dispatch,
    "combine": Tap._note_combine,
    "barrier": Tap._note_barrier,
}


def _raw(ids: Tensor) -> bytes:
    """The bytes of ids on the CPU that a call has accepted, in a quarter of the time that numpy takes."""
    if not ids.is_contiguous():
        ids = ids.contiguous()
    address = ids.data_ptr()
    return _MEMORY[address : address + ids.nbytes]
