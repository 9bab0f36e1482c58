"""What differs between the CPU and a GPU outside the kernels: where outputs come from, and streams."""

import torch

from deep_ep_py.devices.cpu import CpuDevice, InterpreterDevice
from deep_ep_py.devices.cuda import CudaDevice
from deep_ep_py.devices.interface import Device


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device that `device=` names. By default it is the current CUDA device if there is one, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device is {device}, but must be the CPU or a CUDA device.")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no GPU. Pass device='cpu'.")
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("A buffer cannot be built while a CUDA graph is being captured. Build it beforehand.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def open_device(device: torch.device, num_cores: int, kernels: str) -> Device:
    """`num_cores` is this rank's share of the host's cores."""
    if device.type == "cuda":
        return CudaDevice(device)
    return InterpreterDevice(num_cores) if kernels == "triton" else CpuDevice(num_cores)
