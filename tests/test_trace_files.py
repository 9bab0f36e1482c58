"""The writer: flushing, rotating, cleaning up, and what happens when it cannot keep up."""

import multiprocessing
import os
import random
import resource
import signal
import stat
import time

import pytest

from deep_ep_py import Options
from deep_ep_py.trace import open_recorder
from deep_ep_py.trace.reader import Problems, find_runs
from tests.ranks import on_ranks
from tests.traced import files_of, lines_of, record, records_of, tracing


def _recorder(folder, rank=0, **settings):
    return open_recorder(tracing(folder, **{"trace_flush_secs": 100, **settings}), rank, rank + 1)


def _log(recorder, indices, **fields):
    for index in indices:
        recorder.record("step", time.monotonic_ns(), "ok", index=index, **fields)


def _eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def _read(folder):
    problems = Problems()
    (run,) = find_runs(folder, problems)
    return list(run.first.records(problems)), problems.lines()


def test_it_is_off_without_a_folder():
    assert open_recorder(Options(), 0, 1) is None


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"trace_dir is .*file/logs"):
        _recorder(tmp_path / "file" / "logs")


def test_it_flushes_by_count_and_when_it_closes(tmp_path):
    recorder = _recorder(tmp_path, trace_flush_records=5)
    _log(recorder, range(4))
    time.sleep(0.05)
    assert not files_of(tmp_path)
    _log(recorder, [4])
    _eventually(lambda: len(records_of(tmp_path)) == 5)
    _log(recorder, [5], text='"\n}\udcff')
    recorder.close()
    _log(recorder, [6])
    assert [line["index"] for line in records_of(tmp_path)] == list(range(6))
    assert records_of(tmp_path)[5]["text"] == '"\n}\udcff'


def test_it_flushes_by_time_while_idle(tmp_path):
    recorder = _recorder(tmp_path, trace_flush_secs=0.02)
    _log(recorder, [0])
    _eventually(lambda: records_of(tmp_path))
    recorder.close()


_kept = []


def _log_and_end(folder):
    _kept.append(_recorder(folder))
    _log(_kept[0], range(3))


@on_ranks(1, backends=["native"])
def test_it_flushes_when_a_worker_ends_and_not_when_its_child_does(world, tmp_path):
    recorder = _recorder(tmp_path / "parent")
    _log(recorder, [0])
    worker = multiprocessing.get_context("fork").Process(target=_log_and_end, args=(tmp_path / "worker",))
    worker.start()
    worker.join()
    assert len(records_of(tmp_path / "worker")) == 3 and not files_of(tmp_path / "parent")


def test_files_rotate_are_compressed_and_are_private(tmp_path):
    recorder, choose = _recorder(tmp_path / "logs", trace_file_bytes=4000), random.Random(0)
    for start in range(0, 300, 50):
        _log(recorder, range(start, start + 50), padding="x" * choose.choice([0, 900]))
        recorder.flush()
    recorder.close()
    files = files_of(tmp_path / "logs")
    assert len(files) > 5 and all(path.suffix == ".gz" for path in files[:-1])
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE((tmp_path / "logs").stat().st_mode) == 0o700
    lines, problems = _read(tmp_path / "logs")
    assert [line["index"] for line in lines] == list(range(300)) and not problems


def test_cleaning_up_touches_only_its_own_closed_files(tmp_path):
    ended, running, other_rank = _recorder(tmp_path), _recorder(tmp_path), _recorder(tmp_path, 1)
    for recorder in (ended, running, other_rank):
        _log(recorder, [0])
        recorder.flush()
    ended.close()
    other_rank.close()
    (tmp_path / "notes.jsonl").write_text("mine")
    (tmp_path / "deep-ep-20200101T000000Z-00000000-rank0-000000.jsonl.bak").write_text("mine")
    (tmp_path / "deep-ep-20200101T000000Z-00000000-rank0-000001.jsonl").symlink_to("notes.jsonl")
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0), follow_symlinks=False)
    others = {path for path in tmp_path.iterdir() if ended.writer.series.run not in path.name}

    recorder, choose = _recorder(tmp_path, trace_max_bytes=20_000), random.Random(0)
    recorder.declare("layout", size=3)
    for index in range(200):
        _log(recorder, [index], padding=choose.randbytes(300).hex())
        recorder.flush()
    recorder.close()
    running.close()
    ours = {path for path in tmp_path.iterdir() if recorder.writer.series.run in path.name}
    assert set(tmp_path.iterdir()) == others | ours
    assert 10_000 < sum(path.stat().st_size for path in ours) <= 20_000
    assert lines_of(min(ours))[0]["state"] == {"layout": {"size": 3}} and lines_of(max(ours))[-1]["index"] == 199


def test_old_records_expire_while_it_runs(tmp_path):
    recorder = _recorder(tmp_path, trace_flush_secs=0.01, trace_max_age_secs=0.2)
    _log(recorder, [0])
    _eventually(lambda: files_of(tmp_path))
    _eventually(lambda: not files_of(tmp_path))
    recorder.close()


def test_a_full_queue_drops_and_counts(tmp_path):
    recorder = _recorder(tmp_path, trace_queue_bytes=1000)
    _log(recorder, range(5000))
    recorder.close()
    lines, problems = _read(tmp_path)
    num_dropped = sum(line["count"] for line in lines if line["op"] == "dropped")
    assert 0 < num_dropped == 5000 - sum(line["op"] == "step" for line in lines)
    assert "the recorder dropped" in problems[0]


@on_ranks(1, backends=["native"])
def test_a_full_disk_drops_and_counts(world, tmp_path):
    recorder, limits = _recorder(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    _log(recorder, range(3))
    recorder.flush()
    resource.setrlimit(resource.RLIMIT_FSIZE, (files_of(tmp_path)[0].stat().st_size + 30, limits[1]))
    for start in (3, 13):
        recorder.declare("layout", size=start)
        _log(recorder, range(start, start + 10))
        recorder.flush()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    _log(recorder, [23])
    recorder.close()
    *before, state, dropped, after = _read(tmp_path)[0]
    assert [line["index"] for line in (*before, after)] == [0, 1, 2, 23]
    assert (state["value"], dropped["count"], dropped["reason"]) == ({"size": 13}, 22, "File too large")


def _log_until_killed(world, folder):
    recorder = _recorder(folder / str(world.rank), trace_flush_records=10, trace_file_bytes=3000)
    _log(recorder, range(100))
    recorder.flush()
    _log(recorder, range(100, 300))
    time.sleep(0.0004 * world.rank)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_amid_writing_and_compressing_loses_nothing_that_was_flushed(tmp_path):
    record(_log_until_killed, 4, killed=range(4), folder=tmp_path)
    for folder in tmp_path.iterdir():
        indices = [line["index"] for line in _read(folder)[0]]
        assert indices == list(range(max(100, len(indices))))
