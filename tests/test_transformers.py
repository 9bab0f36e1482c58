"""Tiny random models with their experts split by the plug-in, against the same models in one process."""

import cProfile

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from deep_ep_py import Buffer, ElasticBuffer
from deep_ep_py.nn import register_with_transformers
from tests.ranks import on_ranks
from tests.tiny_models import CONFIGS, VOCABULARY, save_model

BACKENDS = ["native", "cuda"]
SHARED = {"tp_size": 2, "tp_plan": {}, "ep_size": 2}
SEPARATE = {"fsdp_size": 2, "ep_size": 2}
CALLS = {"low latency": Buffer.low_latency_dispatch, "high throughput": ElasticBuffer.dispatch}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {family: save_model(family, tmp_path_factory.mktemp(family)) for family in CONFIGS}


def load(world, folder, **sizes):
    config = transformers.distributed.DistributedConfig(ep_implementation="deep_ep", **sizes) if sizes else None
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    return model if sizes else model.to(world.device)


def batch(world, number, length):
    return world.put(torch.randint(1, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(number)))


def check_generation(split, whole, prompt, num_steps):
    """Returns the kinds of call that carried the tokens."""
    settings = {"max_new_tokens": num_steps, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with cProfile.Profile() as profile:
        actual = split.generate(prompt, **settings)
    expected = whole.generate(prompt, **settings)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    called = {entry.code for entry in profile.getstats()}
    return {name for name, call in CALLS.items() if call.__code__ in called}


def check_gradients(split, whole, batches, mine, forward=None):
    """FSDP averages the gradients of the ranks' batches."""
    split.train().zero_grad()
    whole.train().zero_grad()
    loss = (split if forward is None else forward)(batches[mine], labels=batches[mine], use_cache=False).loss
    loss.backward()
    losses = torch.stack([whole(each, labels=each).loss for each in batches])
    losses.mean().backward()
    assert_close(loss, losses[mine])
    for name, parameter in split.named_parameters():
        grad = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
        assert_close(grad, whole.get_parameter(name).grad, rtol=1e-3, atol=1e-5, msg=lambda text, at=name: at + text)


@on_ranks(2, backends=BACKENDS)
def test_shared_batch(world, checkpoints):
    register_with_transformers()
    for folder in checkpoints.values():
        split, whole = load(world, folder, **SHARED), load(world, folder)
        assert check_generation(split, whole, batch(world, 0, 5), 4) == {"low latency"}
        assert check_generation(split, whole, batch(world, 0, 301), 4) == {"high throughput", "low latency"}
        check_gradients(split, whole, [batch(world, 1, 9)], 0)
        for use_reentrant in (False, True):
            split.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
            check_gradients(split, whole, [batch(world, 2, 2)], 0)


@on_ranks(2, backends=BACKENDS)
def test_separate_batches(world, checkpoints):
    for folder in checkpoints.values():
        whole = load(world, folder)
        for limit in (None, 12):
            register_with_transformers(max_inference_tokens=limit)
            split = load(world, folder, **SEPARATE)
            calls = check_generation(split, whole, batch(world, world.rank, 3 + 9 * world.rank), 2 + 2 * world.rank)
            assert calls == {"low latency" if limit else "high throughput"}
        check_gradients(split, whole, [batch(world, 1, 20), batch(world, 2, 2)], world.rank)
    with torch.no_grad(), pytest.raises(ValueError, match="has 13 tokens, but max_inference_tokens is 12"):
        split(batch(world, 0, 13))


@on_ranks(4, backends=BACKENDS)
def test_pairs_of_ranks_share_a_batch(world, checkpoints):
    register_with_transformers(max_inference_tokens=7)
    whole, pair = load(world, checkpoints["granitemoe"]), world.rank // 2
    for ep_size in (4, 2):
        split = load(world, checkpoints["granitemoe"], tp_size=2, fsdp_size=2, ep_size=ep_size)
        check_generation(split, whole, batch(world, pair, 4 + 3 * pair), 3)
        check_gradients(split, whole, [batch(world, 1, 7), batch(world, 2, 2)], pair)


@on_ranks(2, backends=BACKENDS)
def test_a_rank_whose_experts_nobody_picks(world, checkpoints):
    register_with_transformers()
    for sizes, batches in ((SHARED, [batch(world, 0, 5)]), (SEPARATE, [batch(world, 0, 5), batch(world, 1, 3)])):
        split, whole = load(world, checkpoints["granitemoe"], **sizes), load(world, checkpoints["granitemoe"])
        for layer in (*split.model.layers, *whole.model.layers):
            layer.block_sparse_moe.router.register_forward_hook(lambda _, __, out: (*out[:2], out[2] % 4))
        check_generation(split, whole, batches[0], 2)
        check_gradients(split, whole, batches, world.rank % len(batches))


@on_ranks(2, backends=BACKENDS)
def test_model_compiles_to_one_graph(world, checkpoints):
    register_with_transformers()
    split, whole = load(world, checkpoints["granitemoe"], **SHARED), load(world, checkpoints["granitemoe"])
    check_gradients(split, whole, [batch(world, 0, 7)], 0, torch.compile(split, fullgraph=True, backend="aot_eager"))
