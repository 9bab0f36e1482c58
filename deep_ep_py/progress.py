"""The progress bar of the `deep-ep` command."""

from deep_ep_py import extras

extras.require("tqdm", "deep-ep trace")

from tqdm import tqdm  # noqa: E402

tqdm.monitor_interval = 0  # no thread of its own beside calls that are being timed


def progress_bar(num_bytes: int, is_shown: bool = True) -> tqdm:
    """Counts bytes of input. It shows only on a terminal, and clears itself at the end."""
    return tqdm(total=num_bytes, unit="B", unit_scale=True, leave=False, disable=None if is_shown else True)
