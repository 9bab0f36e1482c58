"""The step that turns the ids of experts into those of their replicas, which dispatch then treats as experts.

Of a call's tokens that pick expert e, the j-th goes to replica `(rank + e + j) % n` of its n replicas that are not
masked. So a rank's tokens are shared out evenly, and ranks with one token each choose different replicas.
"""

from collections.abc import Callable
from typing import NamedTuple

from deep_ep_py import _native


class PlaceArgs(NamedTuple):
    num_tokens: int
    num_topk: int
    topk_idx: int
    id_bytes: int
    placed: int  # int32 [T, K]: the result, with -1 where every replica is masked
    saved: int  # int32 [T, K, 2]: the dispatch's ids, each with its result
    num_experts: int
    # Only for a dispatch
    starts: int = 0  # int32 [E + 1]: where each expert's replicas begin
    replicas: int = 0  # int32 [replicas, 2]: an id and a rank
    mask: int = 0  # int64 [R]
    rank: int = 0


PlaceStep = Callable[[PlaceArgs], tuple[int, int, int] | None]
"""Returns the `Fault`, the token and the id if it refuses one. A GPU step reports those later, and skips the pick."""


class Placer(NamedTuple):
    place: PlaceStep
    place_again: PlaceStep
    """For a combine: looks its ids up in `saved`, so the placement and the mask may have changed since."""


NATIVE_PLACER = Placer(_native.place_ids, _native.place_ids_again)
