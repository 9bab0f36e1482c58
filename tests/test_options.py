import pytest

from deep_ep_py import Options


def test_later_sources_win(tmp_path, monkeypatch):
    file = tmp_path / "options.toml"
    file.write_text('timeout_secs = 5\nkernels = "triton"\ninstruction_set = "avx2"\n')
    monkeypatch.setenv("DEEP_EP_OPTIONS_FILE", str(file))
    monkeypatch.setenv("DEEP_EP_TIMEOUT_SECS", "7.5")
    monkeypatch.setenv("DEEP_EP_KERNELS", " Native ")
    monkeypatch.setenv("DEEP_EP_LINK", "")
    assert Options.load() == Options(timeout_secs=7.5, kernels="native", instruction_set="avx2")
    assert Options.load(timeout_secs=9).timeout_secs == 9


def test_a_file_as_windows_saves_it(tmp_path):
    file = tmp_path / "options.toml"
    file.write_bytes(b"\xef\xbb\xbf# settings\r\ntimeout_secs = 5\r\n")
    assert Options.load(file) == Options(timeout_secs=5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"timeout = 5", "'timeout' is not a setting"),
        (b'timeout_secs = "soon"', "timeout_secs is 'soon'"),
        (b"timeout_secs = true", "timeout_secs is True"),
        (b"timeout_secs = nan", "timeout_secs is nan"),
        (b"kernels = 3", "kernels is 3"),
        (b"\nkernels = triton", "line 2"),
        ("timeout_secs = 5".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    file = tmp_path / "options.toml"
    file.write_bytes(content)
    with pytest.raises((ValueError, TypeError), match=f"options.toml.*{message}"):
        Options.load(file)


def test_an_unknown_variable_is_named(monkeypatch):
    monkeypatch.setenv("DEEP_EP_KERNEL", "native")
    with pytest.raises(ValueError, match=r"\$DEEP_EP_KERNEL: 'kernel' is not a setting"):
        Options.load()


def test_trace_settings_as_people_type_them(tmp_path, monkeypatch):
    file = tmp_path / "options.toml"
    file.write_text("""trace_dir = ' /Logs/Run 1'\n"trace_max_bytes" = 1e9\ntrace_flush_records = "100"  # text""")
    monkeypatch.setenv("DEEP_EP_TRACE_FILE_BYTES", " 1_000_000")
    wanted = {"trace_max_bytes": 10**9, "trace_flush_records": 100, "trace_file_bytes": 10**6}
    assert Options.load(file) == Options(trace_dir="/Logs/Run 1", **wanted)
    assert Options.load(file, trace_dir="").trace_dir is None


@pytest.mark.parametrize(
    ("last_lines", "message"),
    [
        ('trace_max_bytes = "2 GB"', "trace_max_bytes is '2 GB'"),
        ("trace_flush_records = 1.5", "trace_flush_records is 1.5"),
        ("  'trace_flush_secs' = 0", "trace_flush_secs is 0"),
        ("trace_dir = true", "trace_dir is True"),
        ("trace_dir = /logs", "'trace_dir = /logs' is not valid TOML"),
        ("trace_dir = \N{LEFT DOUBLE QUOTATION MARK}logs", "'trace_dir = .* straight quotes"),
        ('trace_dir = "logs', "'trace_dir = \"logs' is not valid TOML"),
        ("timeout_secs = 6", "'timeout_secs = 6' is not valid TOML"),
        ("trace-dir = 'logs'", "'trace-dir' is not a setting"),
        ("[trace]\ndir = 'logs'", "'trace' is a table"),
    ],
)
def test_an_error_has_the_key_and_the_line(tmp_path, last_lines, message):
    file = tmp_path / "options.toml"
    file.write_bytes(f"# trace_dir = 'old'\r\ntimeout_secs = 5\r\n\r\n{last_lines}".encode())
    with pytest.raises((ValueError, TypeError), match=f"options.toml, line 4: {message}"):
        Options.load(file)
