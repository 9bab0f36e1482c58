"""The Triton page-copy kernel, interpreted, compiled and on a GPU; and what only a GPU has."""

import re

import pytest
import torch
import torch.distributed as dist

from deep_ep_py.kernels.pages import PageKernels
from tests.kv_cases import hand_over, meet, model
from tests.ranks import on_ranks
from tests.test_kv_cache import check_random_copies


@on_ranks(1, backends=("triton", "cuda"))
def test_the_kernel_copies_any_range(world):
    check_random_copies(PageKernels(world.device, "triton"), seed=1, count=100 if world.backend == "cuda" else 12)


@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernel_compiles_to_wide_accesses(capability):
    import triton

    from deep_ep_py.kernels.triton import pages
    from tests import gpu_compile

    triton.runtime.driver.set_active(gpu_compile.AbsentGpu(capability))
    words = torch.zeros(8, dtype=torch.int64)
    for alignment, width in ((16, "v4.b32"), (4, "b32"), (1, "b8")):
        compiled = pages.copy_pages.warmup(words, words, alignment, grid=(1,), **pages.OPTIONS)
        ptx = compiled.asm["ptx"]
        assert set(re.findall(r"st\.global\.(\S+)", ptx)) == {width} and f"ld.global.{width}" in ptx
        assert gpu_compile.resources(compiled)["STACK"] == 0


@on_ranks(2, backends=("cuda",))
def test_a_transfer_comes_after_both_sides_queued_work(world):
    for link in ("auto", "torch", "nixl"):
        ours = model(device=world.device, shared=False)
        ours.write(0, [4, 5], only=None if world.rank == 0 else ())
        with meet(world, ours.cache, link) as exchange, torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            torch.cuda._sleep(200_000_000 * (1 + world.rank))
            for part in ours.parts:
                part[1:3] = part[4:6]  # the sender's blocks are not there yet, and the receiver's are yet to be zeroed
                part[4:6] = 0
            assert hand_over(world, exchange, "push", [1, 2], 8).wait()
            ours.check(0, [1, 2])
            dist.barrier()


@on_ranks(2, backends=("cuda",))
def test_expandable_segments_go_through_boxes(world):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    ours = model(device=world.device, shared=False, blocks=1 << 16)
    ours.write(0, [3], only=None if world.rank == 0 else ())
    with meet(world, ours.cache) as exchange:
        assert hand_over(world, exchange, "pull", [3], 4).wait()
        ours.check(0, [3])
        assert list(exchange.stats()["links"].values()) == ["shared boxes"]
        dist.barrier()
