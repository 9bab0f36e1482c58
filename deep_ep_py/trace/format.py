"""What the writer and the reader of a log agree on. `docs/tracing.md` describes it for other programs."""

import binascii
import json
import re
import secrets
import time
from typing import Any, NamedTuple

import numpy as np

FORMAT = "deep_ep_py trace"
VERSION = 1
CASTS = ("none", "fp8", "fp8_round_scale", "fp8_ue8m0")

_FILE_NAME = re.compile(r"deep-ep-(\d{8}T\d{6}Z-[0-9a-f]{8})-rank(\d+)-(\d+)\.jsonl(\.gz)?", re.ASCII)


class FileName(NamedTuple):
    run: str
    rank: int
    part: int
    is_compressed: bool = False

    @classmethod
    def parse(cls, name: str) -> "FileName | None":
        found = _FILE_NAME.fullmatch(name)
        return cls(found[1], int(found[2]), int(found[3]), bool(found[4])) if found else None

    def __str__(self) -> str:
        return f"deep-ep-{self.run}-rank{self.rank}-{self.part:06}.jsonl{'.gz' * self.is_compressed}"


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}"


def _plain(value: Any) -> Any:
    if isinstance(value, range | set | frozenset):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value).removeprefix("torch.")


_encode = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False).encode


def members(fields: dict[str, Any]) -> bytes:
    """A JSON object without its braces."""
    return _encode(fields)[1:-1].encode()


def outcome_of(outcome: str | BaseException) -> dict[str, str]:
    if isinstance(outcome, BaseException):
        return {"outcome": type(outcome).__name__, "error": str(outcome)}
    return {"outcome": outcome}


def pack_ids(raw: bytes, id_bytes: int, num_experts: int) -> bytes:
    """Base64 of the low bytes of each id in `raw`: as few as leave -1 at `num_experts` or more."""
    if num_experts < 256 or (num_experts == 256 and 255 not in raw[1::id_bytes]):
        raw = raw[::id_bytes]
    else:
        raw = np.frombuffer(raw, f"i{id_bytes}").astype("<u2" if num_experts < 65536 else "<u4").tobytes()
    return binascii.b2a_base64(raw, newline=False)


def pack_unchecked_ids(ids: np.ndarray, num_experts: int) -> bytes:
    return pack_ids(np.where((ids >= 0) & (ids < num_experts), ids, -1).tobytes(), ids.itemsize, num_experts)


def stored_ids(text: str, count: int) -> np.ndarray:
    """`count` unsigned ids, where E or more is no expert."""
    data = binascii.a2b_base64(text, strict_mode=True)
    width = len(data) // count if count else 1
    if width not in (1, 2, 4) or len(data) != width * count:
        raise ValueError(f"ids has {len(data)} bytes, which does not fit {count} picks")
    return np.frombuffer(data, f"<u{width}")


def unpack_ids(text: str, num_tokens: int, num_topk: int, num_experts: int) -> np.ndarray:
    """int64 [T, K], with -1 for no expert."""
    ids = stored_ids(text, num_tokens * num_topk).astype(np.int64).reshape(num_tokens, num_topk)
    ids[ids >= num_experts] = -1
    return ids
