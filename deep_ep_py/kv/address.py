"""Addresses and tickets: the two strings that jobs pass each other by whatever means they have."""

import base64
import binascii
import json
import re
import zlib
from typing import Any, NamedTuple

from deep_ep_py.kv.groups import MAX_TOKENS
from deep_ep_py.layout import MAX_RANKS

MAX_ADDRESS_CHARS = 1 << 20
OFFER, RESERVATION = "offer", "reservation"

_PREFIX = "deep-ep-kv1:"
_MAX_JSON_BYTES = 8 << 20
_MAX_TICKET_CHARS = 64
_HEX = re.compile(r"[0-9a-f]{16,32}")
_TICKET = re.compile(rf"({OFFER}|{RESERVATION}):([0-9a-f]{{16}}):([0-9a-f]{{1,15}}):([0-9]{{1,8}})")


class Address(NamedTuple):
    job: str
    secret: str
    """Whoever knows it may connect."""
    contacts: list[dict[str, str]]
    """For each rank, what each kind of link dials."""

    def __str__(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(zlib.compress(json.dumps(self).encode())).decode()


def read_address(text: Any) -> Address:
    text = _checked_text("address", text, MAX_ADDRESS_CHARS).strip()
    if not text.startswith(_PREFIX):
        raise ValueError(f"The address is not a KV exchange's of this version: it does not start with {_PREFIX!r}.")
    try:
        inflater = zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(text.removeprefix(_PREFIX), b"-_", True), _MAX_JSON_BYTES)
        if not inflater.eof or inflater.unused_data:
            raise ValueError("it unpacks to too much" if inflater.unconsumed_tail else "its end is missing or wrong")
        address = Address(*json.loads(data))
        if not (_HEX.fullmatch(address.job) and _HEX.fullmatch(address.secret)):
            raise ValueError("its job's name is not hexadecimal")
        if not 1 <= len(address.contacts) <= MAX_RANKS:
            raise ValueError(f"it has {len(address.contacts)} ranks")
        if not all(isinstance(each, str) for contact in address.contacts for each in contact.values()):
            raise ValueError("a rank's contact is not text")
    except (binascii.Error, zlib.error, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"The address is damaged: {error}.") from None
    return address


def write_ticket(kind: str, job: str, key: int, num_tokens: int) -> str:
    return f"{kind}:{job}:{key:x}:{num_tokens}"


def read_ticket(text: Any, wanted_kind: str | None) -> tuple[str, str, int, int]:
    """Returns it as a string, then its job, its key and its tokens."""
    text = _checked_text("ticket", text, _MAX_TICKET_CHARS)
    if (found := _TICKET.fullmatch(text)) is None:
        raise ValueError(f"The ticket {text!r} is malformed. It must be a transfer's `ticket`, unchanged.")
    kind, job, key, num_tokens = found[1], found[2], int(found[3], 16), int(found[4])
    if wanted_kind and kind != wanted_kind:
        raise ValueError(f"The ticket is for a job's {kind}, so it goes to {'pull' if kind == OFFER else 'push'}().")
    if num_tokens > MAX_TOKENS:
        raise ValueError(f"The ticket is for {num_tokens} tokens, but the most is {MAX_TOKENS}.")
    return text, job, key, num_tokens


def _checked_text(name: str, text: Any, most_chars: int) -> str:
    if not isinstance(text, (str, bytes)):
        raise TypeError(f"The {name} is a {type(text).__name__}, but must be a string.")
    if len(text) > most_chars:
        raise ValueError(f"The {name} is too long: it has {len(text)} characters, and the most is {most_chars}.")
    return text if isinstance(text, str) else text.decode(errors="replace")
