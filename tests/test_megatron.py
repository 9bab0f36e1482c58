"""Megatron Core, unmodified and from its wheel, with this library as its `deep_ep`."""

import os
import subprocess
import sys
import typing

import pytest
import torch
import torch.distributed as dist
import typing_extensions
from torch.testing import assert_close

from deep_ep_py import ElasticBuffer, alias
from tests.ranks import on_ranks

RELEASE = "megatron-core==0.21.0"
HIDDEN, NUM_EXPERTS, NUM_TOPK = 64, 6, 2


@pytest.fixture(scope="module")
def megatron(pytestconfig):
    """The folder that holds it. It is downloaded once, into pytest's cache."""
    folder = pytestconfig.cache.mkdir(RELEASE.replace("==", "-"))
    if not any(folder.glob("*.dist-info")):
        options = "--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--upgrade"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", folder, RELEASE], check=True)
    return str(folder)


def make_importable(folder):
    sys.path.append(folder)
    typing.override = typing_extensions.override  # all that it needs of Python 3.12
    alias.enable()


def new_inputs(world, num_tokens):
    """Tokens, and a router's probabilities for all experts."""
    torch.manual_seed(world.rank + num_tokens)
    x, probs = world.put(torch.randn(num_tokens, HIDDEN), torch.rand(num_tokens, NUM_EXPERTS))
    return x.requires_grad_(), probs.requires_grad_()


def weighted_experts(rows, ids, weights, first_expert=0):
    outputs = torch.sin(rows[:, None] * (ids[..., None] + first_expert + 1) / 4)
    return (outputs * (weights * (ids >= 0))[..., None]).sum(1)


def check_against_one_process(y, x, probs):
    weights, ids = probs.topk(NUM_TOPK)
    expected = weighted_experts(x, ids, weights)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), (x, probs)) for each in (y, expected)))


def check_fused_a2a(world, first_expert):
    from megatron.core.transformer.moe import fused_a2a

    group = dist.group.WORLD
    # Megatron's own builder of this buffer begins by making a CUDA tensor.
    elastic = ElasticBuffer(group, num_max_tokens_per_rank=900, hidden=HIDDEN, num_topk=NUM_TOPK, deterministic=True)
    trips = []  # every handle lives until the end, as in a model
    for tokens, is_async in (([5, 9, 2], False), ([0, 900, 1], True)):
        timing = {"async_finish": is_async, "allocate_on_comm_stream": is_async}
        x, probs = new_inputs(world, tokens[world.rank])
        weights, ids = probs.topk(NUM_TOPK)
        *received, _, handle = fused_a2a.fused_dispatch(x, ids, weights, NUM_EXPERTS, group, **timing)
        y, _ = fused_a2a.fused_combine(weighted_experts(*received, first_expert), group, handle, **timing)
        trips.append((y, x, probs))
        weights, ids = probs.topk(NUM_TOPK)
        *received, _, handle = fused_a2a.deepepv2_dispatch(elastic, x, ids, weights, NUM_EXPERTS, len(x), **timing)
        y, _ = fused_a2a.deepepv2_combine(elastic, weighted_experts(*received, first_expert), handle, **timing)
        trips.append((y, x, probs))
    for trip in reversed(trips):
        check_against_one_process(*trip)


def check_token_dispatcher(world, first_expert):
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.token_dispatcher import _DeepepManager

    config = TransformerConfig(num_layers=1, hidden_size=HIDDEN, num_attention_heads=1, num_moe_experts=NUM_EXPERTS)
    manager = _DeepepManager(dist.group.WORLD, NUM_EXPERTS // world.size, NUM_TOPK, NUM_EXPERTS, config)
    x, probs = new_inputs(world, 20 + world.rank)
    manager.setup_metadata(probs.topk(NUM_TOPK).indices, probs)
    rows, weights = manager.get_permuted_hidden_states_by_experts(manager.dispatch(x))
    ids = world.put(torch.repeat_interleave(manager.get_number_of_tokens_per_expert()))
    rows = weighted_experts(rows, ids[:, None], weights[:, None], first_expert)
    check_against_one_process(manager.combine(manager.get_restored_hidden_states_by_experts(rows)), x, probs)


@on_ranks(3, backends=["native", "cuda"])
def test_forward_and_backward(world, megatron):
    if world.backend != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Megatron names no device, so its buffers would go to a GPU
    make_importable(megatron)
    first_expert = world.rank * NUM_EXPERTS // world.size
    check_fused_a2a(world, first_expert)
    check_token_dispatcher(world, first_expert)
