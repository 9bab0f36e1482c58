"""The progress bar of `deep-ep trace`."""

from typing import Any

from deep_ep_py import extras


def progress_bar(num_bytes: int, is_shown: bool = True) -> Any:
    """Counts bytes of input. It shows only on a terminal, and clears itself at the end."""
    extras.require("tqdm", "deep-ep trace")
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # no thread of its own beside calls that are being timed
    return tqdm(total=num_bytes, unit="B", unit_scale=True, leave=False, disable=None if is_shown else True)
