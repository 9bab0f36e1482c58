"""What only the compiled kernels show: wide accesses, ordered signals, no spills, and calls into NVSHMEM."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from deep_ep_py.kernels.triton import launcher, remote
from deep_ep_py.links import nvshmem
from tests import gpu_compile

pytestmark = pytest.mark.triton
VARIANTS = gpu_compile.variants()


def _memory_instructions(ptx):
    return re.findall(r"\b(?:bar\.sync|barrier\.sync|(?:ld|st|atom|red)\.[\w.:]*global[\w.:]*)", ptx)


def _check_signals(ptx):
    instructions = _memory_instructions(ptx)
    releases = [index for index, name in enumerate(instructions) if name.startswith("st.release.sys")]
    assert releases
    for index in releases:
        earlier = next(name for name in reversed(instructions[:index]) if name.startswith(("bar", "st.global")))
        assert earlier.startswith("bar"), "a store of one warp could be overtaken by the signal"


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("name", VARIANTS)
def test_every_kernel(name, capability):
    compiled = gpu_compile.compile_for(capability, VARIANTS[name])
    ptx = compiled.asm["ptx"]
    assert gpu_compile.resources(compiled)["STACK"] == 0
    assert not re.search(r"\b(fma\.rn\.f32|div\.full|div\.approx|trap;)", ptx)
    assert not re.search(r"ld\.global\.nc", ptx), "a message must not be read through the read-only cache"
    # Counts and addresses are all run-time arguments, so no call compiles anew for its token count or its rank.
    assert set(re.findall(r"\bi\d+|constexpr", str(list(compiled.src.signature.values())[:-1]))) == {"i64"}
    assert not any(compiled.src.attrs.values())
    if name != "count_routing":
        _check_signals(ptx)
        assert ("ld.acquire.sys" in ptx) == (name != "arrive")
    if "_send" in name or "_receive" in name:
        assert "ld.global.v4.b32" in ptx and "st.global.v4.b32" in ptx
        assert "logfmt" in name or not re.search(r"(ld|st)\.global\.b16", ptx)


@pytest.mark.parametrize(
    "shape",
    [
        {"num_ranks": 3, "hidden": 2881, "num_topk": 33, "num_experts": 100, "dtype": torch.float16},
        {"num_ranks": 1, "hidden": 1, "num_topk": 1, "num_experts": 1, "dtype": torch.float32},
        {"num_ranks": 64, "hidden": 20480, "num_topk": 6, "num_experts": 40},
    ],
    ids=str,
)
def test_other_shapes_compile(shape):
    for name, variant in gpu_compile.variants(**shape).items():
        if name.endswith(("ue8m0", "packed", "logfmt")):
            _check_signals(gpu_compile.compile_for(90, variant).asm["ptx"])


@pytest.mark.parametrize(
    ("name", "lane"),
    [
        (name, {"can_shrink": True})
        for name in ("dispatch_send, fp8", "dispatch_peek, by rank", "combine_receive, by pick")
    ]
    + [(f"dispatch_{step}, fp8", {"largest_host": 4}) for step in ("send", "receive")]
    + [(f"combine_{step}, by host", {"largest_host": 4}) for step in ("send", "forward", "receive")],
    ids=str,
)
def test_the_variants_for_masks_and_gateways(name, lane):
    compiled = gpu_compile.compile_for(90, gpu_compile.variants(**lane)[name])
    assert gpu_compile.resources(compiled)["STACK"] == 0
    _check_signals(compiled.asm["ptx"])


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("dispatch_send, fp8", {"nvshmemx_putmem_nbi_block", "nvshmem_fence", "nvshmemx_putmem_signal_nbi_block"}),
        ("combine_receive, by pick", {"nvshmemx_signal_op"}),
        ("dispatch_peek, by rank", set()),
    ],
)
def test_the_nvshmem_variant_links(name, calls):
    variant = gpu_compile.variants(has_staging=True)[name]
    library = nvshmem.device_library(90)
    compiled = gpu_compile.compile_for(90, variant, library)
    assert set(re.findall(r'symbol = "(nvshmem\w+)"', compiled.asm["ttgir"])) == calls
    assert launcher.uses(compiled, library) == bool(calls)
    assert not re.search(r"\.extern \.func[^;]*nvshmem", compiled.asm["ptx"])
    assert compiled.asm["cubin"]


def test_our_calls_match_nvshmems_headers():
    include = Path(nvshmem.device_library(90).path).parent.parent / "include"
    text = re.sub(r"[\s\\]+", " ", " ".join(path.read_text() for path in include.rglob("*.h")))
    for name, types in remote.SIGNATURES.items():
        # The block-wide calls are declared by macros, which paste the suffix on.
        declared = re.escape(name).replace("_block", r"_?(?:block|##\w+)")
        parameters = re.search(rf"void {declared}\(([^)]*)\) ?\{{", text)[1]
        widths = [
            32 if re.fullmatch(r"int \w+", each.strip()) else 64 for each in parameters.split(",") if each.strip()
        ]
        assert widths == [dtype.primitive_bitwidth for dtype in types], f"{name}({parameters})"
    assert re.search(rf"NVSHMEM_SIGNAL_SET = {remote.SIGNAL_SET.value}\b", text)


def test_our_calls_match_nvshmem4py():
    core = nvshmem.load()
    from nvshmem.bindings import ptr

    inspect.signature(core.init).bind(device=0, uid=0, rank=0, nranks=1, initializer_method="uid")
    inspect.signature(core.buffer).bind(1, except_on_del=False)
    inspect.signature(core.free).bind(0)
    inspect.signature(core.module_init).bind(core.NvshmemKernelObject.from_handle(1))
    assert ptr.__doc__.startswith("ptr(intptr_t dest, int pe)")
    assert core.get_unique_id(empty=True)._data.view("uint8").shape == (128,)
    assert core.init_status() < core.InitStatus.STATUS_IS_INITIALIZED


def test_versions_that_cannot_work_together_are_named():
    for pair in (("3.4.5", "3.6.0"), ("3.6.5", "3.6.0+git1"), ("3.9.1", "3.9.0")):
        nvshmem.check_versions(*pair)
    with pytest.raises(RuntimeError, match=r"Triton 3\.6\.0 cannot link .* NVSHMEM 3\.9\.1"):
        nvshmem.check_versions("3.9.1", "3.6.0")
    with pytest.raises(RuntimeError, match=r"NVSHMEM is 3\.3\.20"):
        nvshmem.check_versions("3.3.20", "3.9.0")


def test_our_calls_match_cuda_bindings():
    from cuda.bindings import driver

    from deep_ep_py.links import cuda_driver, cuda_exports, cuda_ipc

    assert cuda_driver.HANDLE_BYTES == driver.CU_IPC_HANDLE_SIZE and driver.CUipcMemHandle().getPtr()
    assert driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS == 1
    source = "".join(map(inspect.getsource, (cuda_driver, cuda_exports, cuda_ipc)))
    calls = re.findall(r"\bcall\(\s*driver\.(\w+), ([^()]*)", source)
    assert len(calls) > 6
    for name, arguments in calls:
        inspect.signature(getattr(driver, name)).bind(*arguments.split(", "))
