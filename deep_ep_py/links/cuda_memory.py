"""GPU memory that torch did not allocate, as tensors."""

import weakref

import torch

from deep_ep_py.layout import BASE_ALIGNMENT


class _Array:
    def __init__(self, address: int, num_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def padding_of(address: int) -> int:
    """The bytes to skip at the start of an allocation, which is made 2 MiB larger than its buffer."""
    return -address % BASE_ALIGNMENT


def zeroed_tensor(address: int, num_bytes: int, device: torch.device) -> tuple[torch.Tensor, weakref.ref]:
    """Returns a uint8 tensor, and a reference that is alive as long as any view of it is."""
    array = _Array(address, num_bytes)
    with torch.inference_mode(False):
        tensor = torch.as_tensor(array, device=device).zero_()
    torch.cuda.current_stream(device).synchronize()  # peers may write as soon as they learn the address
    return tensor, weakref.ref(array)
