"""`deep-ep trace report`, and reading logs that are damaged."""

import gzip
import html.parser
import itertools
import json
import random
import re
import shutil
import time
import tracemalloc

import numpy as np
import pytest
import torch.distributed as dist

from deep_ep_py.trace.latencies import Latencies
from deep_ep_py.trace.report.load import MAX_PERIODS, ExpertLoad
from tests.cases import Case
from tests.traced import SAMPLE, command, files_of, kv_transfers, lines_of, moving_experts, record, tracing


def _with_a_slow_rank(world, folder, slow):
    x, ids, weights = Case(only_expert=5).inputs(world.rank)
    with world.buffer(options=tracing(folder)) as buffer:
        dist.barrier()
        for _ in range(10):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 6, 8, use_fp8=False)
            time.sleep(0.04 * (world.rank == slow))
            buffer.low_latency_combine(rows, ids, weights, handle)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    record(_with_a_slow_rank, 3, folder=folder, slow=1)
    return folder


@pytest.fixture
def logs(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "logs")


class _Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {f"id={value}" if name == "id" else name for name, value in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def test_a_slow_rank_and_a_busy_expert_are_named(recorded, tmp_path, capsys):
    page, timeline = tmp_path / "report.html", tmp_path / "timeline.json"
    status, printed = command(capsys, "trace", "report", recorded, "--html", page, "--perfetto", timeline)
    assert status == 0 and "Problems" not in printed
    assert "The others wait for rank 1 on" in printed and "Expert 5 has 8.00 times the mean load" in printed
    assert re.search(r"\n5 +390 +100.0%", printed) and re.search(r"low_latency_combine +30 ", printed)

    parsed = _Page(page)
    assert {"id=expert-load", "id=wait-matrix"} <= parsed.attributes
    assert not parsed.attributes & {"src", "href"} and not parsed.tags & {"script", "link"}
    assert any(re.fullmatch(r"rank 0 waited [\d.]+ m?s for rank 1", text) for text in parsed.texts)
    assert page.stat().st_mode & 0o077 == timeline.stat().st_mode & 0o077 == 0

    events = json.loads(timeline.read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and event["pid"] == 1]
    lines = lines_of(files_of(recorded)[0])[2:]
    assert [(each["name"], each["dur"]) for each in slices] == [(line["op"], line["ns"] / 1000) for line in lines]
    assert [event["args"]["name"][:6] for event in events if event["name"] == "process_name"] == [
        f"rank {rank}" for rank in range(3)
    ]


def _edit(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines[:-1], lines[-1][:30]], ":22: the last line is cut short"),
        (lambda lines: lines[:5] + lines[8:], ":6: gap: records 4 to 6 are missing"),
        (lambda lines: lines[:5] + lines[4:], ":6: record 3 comes twice"),
        (lambda lines: [*lines[:4], "[1, 2]\n", *lines[5:]], ":5: it is not a JSON object"),
        (lambda lines: [*lines[:4], lines[4].replace('"ns":', '"ns":-'), *lines[5:]], ":5: .* its ns is -"),
        (lambda lines: [*lines[:4], lines[4].replace('"topk":3', '"topk":2'), *lines[5:]], ":5: .* does not fit"),
        (lambda lines: lines[1:], ":1: the file is left out, as it does not begin with a log's header"),
    ],
)
def test_damage_is_reported_by_file_and_line(logs, capsys, change, message):
    _edit(files_of(logs, 2)[0], change)
    status, printed = command(capsys, "trace", "report", logs)
    assert status == 0 and re.search(re.escape(str(files_of(logs, 2)[0])) + message, printed)
    assert "The others wait for rank 1" in printed


def test_a_missing_rank_is_reported_and_can_still_be_named(logs, capsys):
    files_of(logs, 1)[0].unlink()
    printed = command(capsys, "trace", "report", logs)[1]
    assert f"{files_of(logs)[0]}:1: the run has 3 ranks, but no file of rank 1" in printed
    assert "The others wait for rank 1:" in printed


def test_a_cut_archive_gives_what_it_has(logs, capsys):
    (path,) = files_of(logs)
    path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes())[:-60])
    path.unlink()
    assert re.search(r"jsonl.gz:\d+: cannot read on from here", command(capsys, "trace", "report", logs)[1])


@pytest.mark.parametrize("action", ["report", "replay"])
def test_a_newer_version_is_refused(logs, capsys, action):
    _edit(files_of(logs, 1)[0], lambda lines: [lines[0].replace('"version":1', '"version":2'), *lines[1:]])
    status, printed = command(capsys, "trace", action, logs)
    assert status == 2 and f"{files_of(logs, 1)[0]}:1: the format is version 2" in printed


def test_a_log_that_went_through_an_editor_reads_the_same(logs, recorded, capsys):
    for index, path in enumerate(sorted(logs.iterdir())):
        text = "\r\n\r\n".join(json.dumps(line | {"later": 1}, sort_keys=True) for line in lines_of(path))
        (logs / f"host {index}").mkdir()
        (logs / f"host {index}" / "renamed.jsonl").write_bytes(text.encode("utf-8-sig"))
        path.unlink()
    assert command(capsys, "trace", "report", logs) == command(capsys, "trace", "report", recorded)


def test_text_in_a_log_stays_text(logs, tmp_path, capsys):
    evil = json.dumps("</p><script>x</script>\x1b[2J\udcff")
    fields = f'"op":{evil},"start_ns":5,"ns":9,"outcome":{evil},"error":{evil},"odd":NaN'
    _edit(
        files_of(logs, 1)[0], lambda lines: [re.sub('"host":".*?"', lambda _: f'"host":{evil}', lines[0]), *lines[1:]]
    )
    _edit(files_of(logs, 1)[0], lambda lines: [*lines, f'{{"n":21,{fields}}}\n'])
    page, timeline = tmp_path / "report.html", tmp_path / "timeline.json"
    status, printed = command(capsys, "trace", "report", logs, "--html", page, "--perfetto", timeline)
    assert status == 0 and "<script>" in printed and "\x1b" not in printed
    assert "script" not in _Page(page).tags
    events = json.loads(timeline.read_text(), parse_constant=pytest.fail)["traceEvents"]
    assert [event["ph"] for event in events if event["name"] == json.loads(evil)] == ["X"]


def test_slices_of_one_thread_never_overlap(logs, tmp_path, capsys):
    choose, (path,) = random.Random(0), files_of(logs)
    times = [{"start_ns": 1000 * choose.randrange(1000), "ns": 1000 * choose.randrange(500)} for _ in range(400)]
    lines = [{"n": n, "op": "kv_pull", "outcome": "ok", **each} for n, each in enumerate(times)]
    path.write_text("\n".join(map(json.dumps, [lines_of(path)[0], *lines])))
    command(capsys, "trace", "report", path, "--perfetto", tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    slices = sorted((each["tid"], each["ts"], each["ts"] + each["dur"]) for each in events if each["ph"] == "X")
    assert all(one[0] < other[0] or one[2] <= other[1] for one, other in itertools.pairwise(slices))
    begun, ended = ([each["id"] for each in events if each["ph"] == phase] for phase in "be")
    assert begun == ended and 0 < len(begun) == 400 - len(slices)


def test_no_field_of_any_value_crashes_a_report(tmp_path, capsys):
    choose, values = random.Random(0), [None, -1, 0, 1.5, 10**30, 2**62, "", "x", [], [[]], [-1, 9], {}, True]
    for _ in range(60):
        for path in SAMPLE.iterdir():
            lines = lines_of(path)
            for line in choose.sample(lines[1:], 2) + lines[:1] * (choose.random() < 0.2):
                target = line.get("value", line) if choose.random() < 0.5 else line
                target[choose.choice([name for name in target if name != "version"])] = choose.choice(values)
            (tmp_path / path.name.removesuffix(".gz")).write_text("".join(json.dumps(line) + "\n" for line in lines))
        outputs = "--html", tmp_path / "page", "--perfetto", tmp_path / "timeline"
        assert command(capsys, "trace", "report", tmp_path, *outputs)[0] == 0


def test_what_is_not_a_log_is_refused(tmp_path, logs, capsys):
    assert "does not exist" in command(capsys, "trace", "report", tmp_path / "none")[1]
    (tmp_path / "empty").mkdir()
    assert command(capsys, "trace", "report", tmp_path / "empty")[0] == 2
    assert "no run with 'x' in its name" in command(capsys, "trace", "report", logs, "--run", "x")[1]
    assert "is a log" in command(capsys, "trace", "report", logs, "--html", files_of(logs)[0])[1]


def test_kv_rates_and_placed_experts(tmp_path, capsys):
    record(kv_transfers, 3, folder=tmp_path / "kv")
    printed = command(capsys, "trace", "report", tmp_path / "kv")[1]
    assert re.search(r"kv_offer +2 +2.56 kB +[\d.]+ \w?B/s", printed) and re.search(r"kv_pull +4 +2.56 kB", printed)
    assert "kv_offer: 1 cancelled" in printed and "Problems" not in printed

    record(moving_experts, 2, folder=tmp_path / "experts")
    printed = command(capsys, "trace", "report", tmp_path / "experts")[1]
    assert printed.count("Expert 3 has 4.00 times the mean load") == 2 and "Rank 0 receives 2.00 times" in printed
    assert re.search(r"exchange_experts +4 +1.02 kB", printed) and "Problems" not in printed


def test_version_1_still_reads_the_same(capsys):
    status, printed = command(capsys, "trace", "report", SAMPLE)
    assert status == 0 and "Problems" not in printed
    assert re.findall(r"(\d+) operations in", printed) == ["22", "8", "5", "4", "58", "14"]
    for fact in (
        "exchange_experts       4  2.61 ms  3.34 ms",
        "1           14.8 ms    11.6 ms",
        "Expert 3 has 4.00 times the mean load, and 3 of 4 experts have none. Rank 0 receives 1.50 times",
        "Expert 40 has 26.14 times the mean load, and 1,408 of 1,464 experts have none",
        "kv_pull      2  2.56 kB    1.55 MB/s",
    ):
        assert fact in printed


def test_memory_does_not_grow_with_the_log(logs, tmp_path, capsys):
    (path,) = files_of(logs)
    header, _, dispatch, combine, *_ = lines_of(path)
    peaks = []
    for count in (2500, 12_500):
        lines = ({**(dispatch, combine)[n % 2], "n": n, "start_ns": 1000 * n} for n in range(count))
        path.write_text("\n".join(map(json.dumps, [header, *lines])))
        tracemalloc.start()
        command(capsys, "trace", "report", path, "--perfetto", tmp_path / "timeline.json")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_and_loads_match_numpy(seed):
    generator = np.random.default_rng(seed)
    durations, latencies = generator.lognormal(12, 1 + seed / 2, 1000).astype(int) + 100, Latencies()
    starts, ids, load = (
        generator.integers(0, 10 ** (3 + 2 * seed), 1000),
        generator.integers(0, 9, (1000, 4)),
        ExpertLoad(8),
    )
    for ns, start, picks in zip(durations.tolist(), starts.tolist(), ids, strict=True):
        latencies.add(ns)
        load.add(start, picks)
    for percent in (50, 90, 99, 100):
        assert latencies.percentile(percent) == pytest.approx(
            np.percentile(durations, percent, method="inverted_cdf"), 0.003
        )
    first_ns, picks = load.by_period()
    periods = (starts - first_ns) // load.period_ns
    assert len(picks) <= MAX_PERIODS
    assert picks.tolist() == [
        np.bincount(ids[periods == row].ravel(), minlength=9)[:8].tolist() for row in range(len(picks))
    ]
