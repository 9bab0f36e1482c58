"""The steps of the exchange, once for each kind of device."""

import torch

from deep_ep_py import extras
from deep_ep_py.devices.interface import Device
from deep_ep_py.kernels.cpu import CpuKernels
from deep_ep_py.kernels.interface import Kernels, Site
from deep_ep_py.kernels.relayed import RelayedKernels
from deep_ep_py.options import Options


def open_kernels(site: Site, device: Device, options: Options) -> Kernels:
    kernels = _choose(site, device.device, options)
    return kernels if site.link.relay is None else RelayedKernels(kernels, site.link.relay, device)


def _choose(site: Site, device: torch.device, options: Options) -> Kernels:
    if device.type == "cpu" and options.kernels != "triton":
        return CpuKernels(site, options.instruction_set)
    if options.kernels == "native":
        raise ValueError(f"kernels is 'native', which takes CPU tensors, but device is {device}.")
    extras.require("triton", "The GPU kernel set")
    from deep_ep_py.kernels.triton.steps import TritonKernels  # importing Triton takes a while

    return TritonKernels(site, device, options.timeout_secs)
