"""Compiles the Triton kernels for a GPU that is not there."""

import math
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from deep_ep_py.kernels.interface import CombineArgs, CountArgs, DispatchArgs
from deep_ep_py.kernels.triton import spec, steps
from deep_ep_py.kernels.triton.launcher import compile_kernel
from deep_ep_py.layout import Cast, CombineFormat, DispatchFormat, RouteFormat, Rows


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def variants(num_ranks=8, hidden=7168, num_topk=8, num_experts=256, dtype=torch.bfloat16, **lane):
    """Each kind of launch, by name: its kernel, its argument types and its `Spec`."""
    common = spec.lane_fields(num_ranks, **lane)
    common |= {"id_bytes": 8, "alignment": math.gcd(16, hidden), "scale_alignment": 16}
    padded, by_rank, packed = (RouteFormat.of(0, num_ranks, num_experts, num_topk, rows) for rows in Rows)
    scaled = {"dtype": torch.float8_e4m3fn, "hidden": hidden, "scale_bytes": 224, "has_weights": True}
    messages = {
        "fp8": DispatchFormat.of(padded, dtype, hidden, cast=Cast.FP8),
        "ue8m0": DispatchFormat.of(padded, dtype, hidden, cast=Cast.FP8_UE8M0, has_weights=True),
        "by rank": DispatchFormat.of(by_rank, dtype, hidden, has_weights=True),
        "packed": DispatchFormat.of(packed, **scaled),
        "by pick": CombineFormat.of(padded, dtype, hidden),
        "logfmt": CombineFormat.of(padded, dtype, hidden, use_logfmt=True),
        "early sum": CombineFormat.of(padded, dtype, hidden, has_weights=True),
        "from ranks": CombineFormat.of(by_rank, dtype, hidden, has_weights=True),
        "from packed": CombineFormat.of(packed, dtype, hidden, has_weights=True),
    }
    if common["HP"]:
        messages["by host"] = CombineFormat.of(by_rank, dtype, hidden, has_weights=True, by_host=True)
    found = {
        "arrive": (steps.arrive, (), spec.Spec(**common)),
        "await_arrivals": (steps.await_arrivals, (), spec.Spec(**common)),
        "count_routing": (steps.count_routing, (CountArgs,), spec.Spec(**common, **spec.route_fields(by_rank))),
    }
    for name, message in messages.items():
        fields = spec.Spec(
            **common, **spec.message_fields(message), transposes_scales=name in ("fp8", "ue8m0", "packed")
        )
        kernels, arg_type = (steps.combine_send, steps.combine_receive), CombineArgs
        if isinstance(message, DispatchFormat):
            kernels, arg_type = (steps.dispatch_send, steps.dispatch_receive), DispatchArgs
        for kernel in kernels + {"by rank": (steps.dispatch_peek,), "by host": (steps.combine_forward,)}.get(name, ()):
            found[f"{kernel.__name__}, {name}"] = kernel, (arg_type,), fields
    return found


def compile_for(capability, variant, library=None):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    return compile_kernel(*variant, library)


def resources(compiled):
    """Such as {"REG": 64, "STACK": 0}."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    line = usage.split(f"Function {compiled.name}:")[1].splitlines()[1]
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", line)}
