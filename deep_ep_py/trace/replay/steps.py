"""Lines the ranks' logs up, call by call."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from deep_ep_py.trace.reader import Problems, Record, Run, is_count

Number = tuple[int, int]


class Call(NamedTuple):
    """A call that all ranks make together."""

    number: Number
    records: dict[int, Record]
    """Of the ranks that recorded it."""

    @property
    def any(self) -> Record:
        return next(iter(self.records.values()))


def number_of(value: object) -> Number:
    if not (isinstance(value, list) and len(value) == 2 and all(map(is_count, value))):
        raise ValueError(f"{value!r} is not a call's number")
    return value[0], value[1]


def steps(run: Run, problems: Problems, on_read: Callable[[int], object]) -> Iterator[Call | tuple[int, Record]]:
    """The calls in order. Between them come the other records, each with its rank, in that rank's order."""
    streams = {rank: series.records(problems, on_read) for rank, series in sorted(run.series.items())}
    heads: dict[int, tuple[Number, Record]] = {}
    last: Number = (-1, -1)
    while True:
        for rank in [rank for rank in streams if rank not in heads]:
            for record in streams[rank]:
                if "call" not in record:
                    yield rank, record
                    continue
                try:
                    if (number := number_of(record["call"])) <= last:
                        raise ValueError(f"call {list(number)} comes after {list(last)}")
                except ValueError as error:
                    problems.add(record["at"], f"the record is left out: {error}")
                    continue
                heads[rank] = number, record
                break
            else:
                del streams[rank]
        if not heads:
            return
        last = min(number for number, _ in heads.values())
        yield Call(last, {rank: heads.pop(rank)[1] for rank in sorted(heads) if heads[rank][0] == last})
