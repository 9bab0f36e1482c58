"""One rank's series of files on disk: appending, rotating, compressing and cleaning up."""

import contextlib
import fcntl
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from deep_ep_py.options import Options
from deep_ep_py.trace.format import FileName, members, new_run_name

_TIDY_SECS = 60
_CHUNK_BYTES = 4 << 20
_LONG_LINE_BYTES = 500
_GZIP = 16 + zlib.MAX_WBITS
_MIN_FILES = 4  # that fit a rank's share of the disk, so that cleaning up never takes all of the past


class Series:
    """Only the writer's thread uses it. A failure raises OSError, and leaves whole lines only."""

    def __init__(self, options: Options, rank: int, header: Callable[[str, int], dict]) -> None:
        assert options.trace_dir
        self.run = new_run_name()
        self.folder = Path(options.trace_dir).expanduser().absolute()
        self._options, self._rank, self._header = options, rank, header
        self._file_bytes = min(options.trace_file_bytes, options.trace_max_bytes // _MIN_FILES)
        self._part, self._first_line, self._size, self._fd = 0, 0, 0, -1
        self._opened_at, self._tidy_at = 0.0, 0.0
        self.num_lines = 0
        """The records written so far, which is the number of the next."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not os.access(self.folder, os.W_OK | os.X_OK):
                raise PermissionError("it is not writable")
        except (OSError, ValueError) as error:
            raise ValueError(f"trace_dir is {str(self.folder)!r}, which cannot hold a log: {error}") from None

    def join(self, run: str) -> None:
        """Takes the name that another rank chose, before anything is written. It goes into paths, so it is checked."""
        if FileName.parse(str(FileName(run, 0, 0))) and not self.num_lines:
            self.run = run

    def append(self, records: list[bytes]) -> None:
        """Numbers and writes `records`, each the members of a JSON object. `num_lines` says how far it got."""
        while records:
            if self._fd < 0:
                self._open()
            count, room = len(records), self._file_bytes - self._size
            if (size := sum(map(len, records))) > room:
                count = max(1, count * room // size)
            words: list[int | bytes] = [0] * (2 * count)
            words[::2], words[1::2] = range(self.num_lines, self.num_lines + count), records[:count]
            self._write(b'{"n":%d,%b}\n' * count % tuple(words))
            self.num_lines += count
            records = records[count:]
            if self._size >= self._file_bytes:
                self._rotate()

    def tidy(self) -> None:
        """Does what time alone calls for. A quiet rank's file is rotated too, or its records would never expire."""
        now, max_age = time.monotonic(), self._options.trace_max_age_secs
        if self._fd >= 0 and now - self._opened_at > max_age / _MIN_FILES:
            self._rotate()
        elif now >= self._tidy_at:
            self._clean_up()

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            self._part += 1
            os.close(fd)

    def _path(self, is_compressed: bool = False) -> Path:
        return self.folder / str(FileName(self.run, self._rank, self._part, is_compressed))

    def _open(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._fd, self._size, self._opened_at = _create(self._path()), 0, time.monotonic()
        self._first_line = self.num_lines
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # keeps other recorders from cleaning it up
        try:
            self._write(b"{%b}\n" % members(self._header(self.run, self._part)))
        except OSError:
            os.close(self._fd)
            self._fd = -1
            self._path().unlink()
            raise

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.pwrite(self._fd, rest, self._size + len(data) - len(rest)) :]
        except OSError:
            os.ftruncate(self._fd, self._size)
            raise
        self._size += len(data)

    def _rotate(self) -> None:
        """While a plain file exists it is the one that counts, so a kill at any point loses nothing."""
        plain, packed = self._path(), self._path(True)
        # Long lines are mostly routing, in which a search for repeats takes three times as long and finds few.
        is_routing = self._size > _LONG_LINE_BYTES * (self.num_lines - self._first_line)
        compressor = zlib.compressobj(1, wbits=_GZIP, strategy=zlib.Z_HUFFMAN_ONLY if is_routing else 0)
        with contextlib.suppress(OSError), open(_create(packed), "wb") as target:
            try:
                with plain.open("rb") as source:
                    while chunk := source.read(_CHUNK_BYTES):
                        target.write(compressor.compress(chunk))
                target.write(compressor.flush())
                target.flush()
            except OSError:
                packed.unlink()
                raise
            plain.unlink()
        self.close()
        self._clean_up()

    def _clean_up(self) -> None:
        """Deletes logs of this rank number and this user, from any run, oldest first."""
        options, files = self._options, []
        self._tidy_at = time.monotonic() + min(_TIDY_SECS, options.trace_max_age_secs / _MIN_FILES)
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            for entry in entries:
                name = FileName.parse(entry.name)
                if name and name.rank == self._rank and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        if (status := entry.stat()).st_uid == os.geteuid():
                            files.append((status.st_mtime, name, status.st_size, entry.path))
        # The open file has yet to grow to its full size.
        total = sum(size for _, _, size, _ in files) + self._file_bytes - (self._size if self._fd >= 0 else 0)
        for modified, name, size, path in sorted(files):
            is_due = total > options.trace_max_bytes or time.time() - modified > options.trace_max_age_secs
            if is_due and name != (self.run, self._rank, self._part, False) and _delete_unless_open(path):
                total -= size


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def _delete_unless_open(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                pass
            os.unlink(path)
    except OSError:
        return False
    return True
