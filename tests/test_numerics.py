"""Every build of the arithmetic agrees with the oracle bit for bit, on the values where that is hardest."""

from dataclasses import dataclass, replace

import pytest
import torch

from deep_ep_py import Options, _native
from tests import oracle
from tests.cases import Case, high_throughput_trip, low_latency_trip
from tests.ranks import on_ranks
from tests.test_low_latency import CASTS

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@dataclass(frozen=True)
class EveryValue(Case):
    """All 65,536 bit patterns in order, then shuffled; values halfway between e4m3's; and sparse small groups."""

    def inputs(self, rank):
        generator = torch.Generator().manual_seed(self.seed)
        patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
        values = patterns.view(torch.float16 if self.dtype == torch.float16 else torch.bfloat16).float()
        shuffled = values[torch.randperm(2**16, generator=generator)]
        e4m3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        ties = torch.cat([(e4m3[1:] + e4m3[:-1]) / 2, torch.tensor([448.0, -448.0])])
        sparse = torch.rand(4096, generator=generator) ** 30 * (torch.rand(4096, generator=generator) < 0.5)
        x = torch.cat([values, shuffled[:16384], shuffled[shuffled.abs() < 1][:16384], ties, -ties, sparse])
        x = torch.nn.functional.pad(x, (0, -len(x) % self.hidden)).view(-1, self.hidden).to(self.dtype)
        _, ids, weights = Case(tokens=(len(x),), num_experts=self.num_experts, num_topk=self.num_topk).inputs(rank)
        return x, ids.clamp(min=0), weights


def _builds(world):
    if world.backend != "native":
        return [world.buffer(32 << 20)]
    return [world.buffer(32 << 20, options=Options(instruction_set=name)) for name in _native.instruction_sets()]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_ranks(1)
def test_every_value(world, dtype):
    case = EveryValue(hidden=8192, max_tokens=16, num_experts=3, num_topk=2, dtype=dtype)
    for buffer in _builds(world):
        for cast, use_logfmt in zip(CASTS[1:], (False, True, False), strict=True):
            low_latency_trip(world, buffer, case, use_logfmt, sums_early="use_ue8m0" in cast, **cast)


@on_ranks(2, backends=["native"])
def test_every_instruction_set_on_ragged_rows(world):
    for buffer in _builds(world):
        for seed in range(24):
            low_latency_trip(world, buffer, Case.random(seed), use_logfmt=seed % 3 == 0, **CASTS[seed % 4])


@on_ranks(1, backends=["native"])
def test_large_calls_on_several_threads(world):
    """These are large enough to be split among threads, and to bypass the cache."""
    torch.set_num_threads(4)
    for buffer in _builds(world):
        for hidden in (7168, 7001):
            case = Case(tokens=(320,), max_tokens=320, hidden=hidden, spread=0.1)
            low_latency_trip(world, buffer, case, return_recv_hook=True)
            low_latency_trip(world, buffer, case, use_fp8=False, use_logfmt=True, sums_early=True)
            high_throughput_trip(world, buffer, replace(case, tokens=(400,)))


def test_logfmt_is_as_close_as_its_levels_allow():
    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)) * 0.1
    logs = x.abs().log2()
    half_step = (logs.amax(1, keepdim=True) - logs.amin(1, keepdim=True)) / 510 / 2
    result = oracle.logfmt(x)
    assert torch.equal(result.sign(), x.sign()) and not torch.equal(result, x)
    assert ((result.abs().log2() - logs).abs() <= half_step + 1e-4).all()
    assert torch.equal(oracle.logfmt(x * 100), x * 100)
