"""Argument checks. They all run before anything is sent."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from deep_ep_py.layout import MAX_EXPERTS, MAX_HIDDEN, MAX_ROWS, MAX_TOPK

ID_DTYPES = (torch.int64, torch.int32)


def check_int(name: str, value: Any, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer.") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name} is {number}, but must be from {lowest} to {highest}.")
    return number


def check_tensor(
    name: str,
    tensor: Any,
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    *,
    is_written: bool = False,
) -> None:
    """A string in `shape` names a dimension that may have any size."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must have {' or '.join(map(str, dtypes))}.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the buffer is on {device}. Move it, or pass device=.")
    if (sizes := tensor.shape) != shape and not _fits(sizes, shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have [{', '.join(map(str, shape))}].")
    if is_written and not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}, but must be contiguous, as it is written in place.")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for index, wanted in enumerate(shape):  # noqa: SIM110 (a generator takes three times as long)
        if isinstance(wanted, int) and sizes[index] != wanted:
            return False
    return True


def check_ids(topk_idx: Any, num_tokens: int | str, num_experts: Any, device: torch.device) -> tuple[int, int]:
    """Returns K and E."""
    check_tensor("topk_idx", topk_idx, device, ID_DTYPES, (num_tokens, "num_topk"))
    num_topk = check_int("topk_idx's second dimension", topk_idx.shape[1], 1, MAX_TOPK)
    check_int("The number of picks in topk_idx", topk_idx.numel(), 0, MAX_ROWS)
    return num_topk, check_int("num_experts", num_experts, 1, MAX_EXPERTS)


def check_hidden(x: torch.Tensor) -> int:
    return check_int("x's hidden size", x.shape[-1], 1, MAX_HIDDEN)


def address_of(name: str, tensor: torch.Tensor | None) -> int:
    """The address of a contiguous tensor, or 0 if it is absent or empty."""
    if tensor is None:
        return 0
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise TypeError(f"{name} is a {type(tensor).__name__} with no memory of its own. Pass a plain tensor.")
    return address
