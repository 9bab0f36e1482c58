"""Memory that torch did not allocate, as CUDA tensors."""

import contextlib
import weakref

import torch

from deep_ep_py.layout import BASE_ALIGNMENT

_PORTABLE_AND_MAPPED = 3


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


def pin(
    buffers: dict[int, torch.Tensor],
    rank: int,
    others: list[torch.Tensor],
    device: torch.device,
    stack: contextlib.ExitStack,
) -> torch.Tensor:
    """Lets kernels reach host memory at its own address. Returns this rank's buffer as a CUDA tensor.

    That buffer stays pinned as long as any view of it lives, and the rest until `stack` closes.
    """
    from cuda.bindings import driver  # CPU builds of torch lack it

    runtime = torch.cuda.cudart()
    same_address = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    if not driver.cuDeviceGetAttribute(same_address, driver.cuDeviceGet(device.index)[1])[1]:
        raise RuntimeError(f"{device} cannot use host memory at the host's addresses, so it needs CUDA IPC or NVSHMEM.")
    array = _Array(buffers[rank].data_ptr(), buffers[rank].nbytes)

    def unpin(tensor: torch.Tensor) -> None:
        runtime.cudaHostUnregister(tensor.data_ptr())

    with torch.cuda.device(device), torch.inference_mode(False):
        for tensor in (*buffers.values(), *others):
            torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE_AND_MAPPED))
            if tensor is buffers[rank]:
                weakref.finalize(array, unpin, tensor).atexit = False
            else:
                stack.callback(unpin, tensor)
        return torch.as_tensor(array, device=device)
