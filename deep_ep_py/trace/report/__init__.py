"""`deep-ep trace report`"""

import contextlib
import os
from pathlib import Path
from typing import TextIO

from deep_ep_py.progress import progress_bar
from deep_ep_py.text import Table, printable
from deep_ep_py.trace.reader import Problems, TraceError, find_runs
from deep_ep_py.trace.report import page
from deep_ep_py.trace.report.findings import Section, sections
from deep_ep_py.trace.report.summary import Summary
from deep_ep_py.trace.report.timeline import Timeline


def report(source: Path, only: str | None = None, html: Path | None = None, perfetto: Path | None = None) -> None:
    """Prints a report of each run in `source`, and writes the files that are asked for."""
    problems = Problems()
    runs = find_runs(source, problems, only)
    taken = {path.resolve() for run in runs for series in run.series.values() for path in series.files.values()}
    for path in filter(None, (html, perfetto)):
        if path.resolve() in taken:
            raise TraceError(f"{path} is a log, or the other output. Choose another name.")
        taken.add(path.resolve())

    with contextlib.ExitStack() as stack:
        page_file = timeline = None
        if html is not None:
            page_file = stack.enter_context(_create(html))
            page_file.write(page.HEAD)
            stack.callback(page_file.write, page.TAIL)
        if perfetto is not None:
            unix_ns = min(series.unix_ns for series in runs[0].series.values())
            timeline = Timeline(stack.enter_context(_create(perfetto)), unix_ns)
            stack.callback(timeline.close)

        def show(found: list[Section]) -> None:
            for section in found:
                items = [str(item) if isinstance(item, Table) else printable(item) for item in section.items]
                print(f"== {printable(section.title)}", *items, "", sep="\n")
            if page_file is not None:
                page_file.write(page.render(found))

        for run in runs:
            summary = Summary(run, problems)
            with progress_bar(run.num_bytes) as bar:
                for rank, series in sorted(run.series.items()):
                    if timeline is not None:
                        timeline.begin(run.name, series)
                    for record in series.records(problems, bar.update):
                        summary.add(rank, record)
                        if timeline is not None:
                            timeline.add(record)
            show(list(sections(summary)))
        if problems.count:
            show([Section("Problems in the logs", list(problems.lines()))])


def _create(path: Path) -> TextIO:
    """For its owner only, like the logs that it is made from."""
    return open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600))
