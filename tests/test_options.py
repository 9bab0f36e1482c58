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
