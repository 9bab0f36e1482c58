"""The steps of the exchange, once for each kind of device."""

import torch

from deep_ep_py.kernels.cpu import CpuKernels
from deep_ep_py.kernels.interface import Kernels, Site
from deep_ep_py.options import Options


def open_kernels(site: Site, device: torch.device, options: Options) -> Kernels:
    return CpuKernels(site, options.instruction_set)
