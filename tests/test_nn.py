"""`Dispatcher` and `MoE` against the same computation in one process."""

import copy
import dataclasses
import functools
import gc
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from deep_ep_py.nn import Dispatcher, MoE
from tests.cases import Case, Expected
from tests.ranks import on_ranks

BACKENDS = ["native", "cuda"]
HIDDEN, INTERMEDIATE = 24, 16
CASE = Case(hidden=HIDDEN, dtype=torch.float32)


def expert(rows, number):
    return torch.sin(rows * (number + 1) / 4)


def inputs_of(world, case):
    x, ids, weights = world.put(*case.inputs(world.rank))
    return x.requires_grad_(), ids, weights.requires_grad_()


def start(dispatcher, case, x, ids, weights):
    """Dispatches and runs the experts. With no rows, the result is not connected to the inputs."""
    rows, row_weights, counts, handle = dispatcher.dispatch(x, ids, weights, case.num_experts)
    if not len(rows):
        return torch.empty_like(rows), handle
    parts = zip(rows.split(counts.tolist()), dispatcher.local_experts(case.num_experts), strict=True)
    return torch.cat([expert(*part) for part in parts]) * row_weights[:, None], handle


def check_against_one_process(y, x, ids, weights):
    expected = (expert(x[:, None], ids[..., None]) * (weights * (ids >= 0))[..., None]).sum(1)
    assert_close(y, expected)
    assert_close(
        (x.grad, weights.grad), torch.autograd.grad(expected.square().sum(), (x, weights)), rtol=1e-4, atol=1e-4
    )


@on_ranks(1, 3, backends=BACKENDS)
def test_rows_arrive_by_expert_and_gradients_return(world):
    dispatcher = Dispatcher()
    changes = [{}, {"tokens": (0, 4)}, {"tokens": (0,)}, {"only_expert": 7}, {"num_experts": 2}, {"tokens": (1500, 2)}]
    for case in (dataclasses.replace(CASE, **change) for change in changes):
        inputs, expected = inputs_of(world, case), Expected(world, case)
        with torch.no_grad():
            received = dispatcher.dispatch(*inputs, case.num_experts)
        assert received.counts.tolist() == expected.aligned
        expected.check_expanded(received.x, expected.xs, received.weights)
        y = dispatcher.combine(*start(dispatcher, case, *inputs))
        y.square().sum().backward()
        check_against_one_process(y, *inputs)


@on_ranks(2, backends=BACKENDS)
def test_handles_outlive_each_other_and_a_growing_buffer(world):
    dispatcher = Dispatcher()
    cases = [dataclasses.replace(CASE, hidden=8 * 6**n, num_topk=n + 1, num_experts=3 + n, seed=n) for n in range(4)]
    inputs = [inputs_of(world, case) for case in cases]
    started = [start(dispatcher, case, *each) for case, each in zip(cases, inputs, strict=True)]
    outputs = {n: dispatcher.combine(*started[n]) for n in (2, 0, 3, 1)}
    (outputs[0].square().sum() + outputs[3].square().sum()).backward()
    for n in (2, 1):
        outputs[n].square().sum().backward()
    for n, y in outputs.items():
        check_against_one_process(y, *inputs[n])


class Stack(torch.nn.Module):
    def __init__(self, dispatcher, num_experts, num_layers):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(
            MoE(dispatcher, HIDDEN, INTERMEDIATE, num_experts, 2) for _ in range(num_layers)
        )

    def forward(self, x, run=lambda layer, x: layer(x)):
        for layer in self.layers:
            x = x + run(layer, x)
        return x


def dense(layer, x):
    """Runs every expert of a layer that has them all on every token."""
    scores, ids = layer.router(x).topk(layer.num_topk)
    gates = x.new_zeros(len(x), layer.num_experts).scatter(1, ids, scores.softmax(1))
    return sum(gates[:, int(number), None] * module(x) for number, module in layer.experts.items())


def split_and_whole(world, num_experts=5, num_layers=2):
    alone = Dispatcher(dist.new_subgroups(1)[0])
    return (Stack(each, num_experts, num_layers).to(world.device) for each in (Dispatcher(), alone))


def check_step(world, split, whole, forward, tokens):
    generator = torch.Generator().manual_seed(sum(tokens))
    everyone = world.put(torch.randn(sum(tokens), HIDDEN, generator=generator)).requires_grad_()
    x = everyone.detach().split(tokens)[world.rank].clone().requires_grad_()
    split.zero_grad()
    whole.zero_grad()
    y, expected = forward(x), whole(everyone, dense)
    y.square().sum().backward()
    expected.square().sum().backward()
    close = functools.partial(assert_close, rtol=1e-4, atol=1e-4)
    close(y, expected.split(tokens)[world.rank])
    close(x.grad, everyone.grad.split(tokens)[world.rank])
    for name, parameter in split.named_parameters():
        if "router" in name:
            dist.all_reduce(parameter.grad)
        close(parameter.grad, whole.get_parameter(name).grad)


def keep_exchanges(context, op, *args, **keywords):
    is_kept = op in (torch.ops.deep_ep_py.dispatch.default, torch.ops.deep_ep_py.combine.default)
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


def offloaded(layer, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        return layer(x)


WAYS_TO_RUN = [
    lambda layer, x: layer(x),
    functools.partial(checkpoint, use_reentrant=True),
    functools.partial(checkpoint, use_reentrant=False),
    functools.partial(
        checkpoint, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(keep_exchanges)
    ),
    offloaded,
]


@on_ranks(3, backends=BACKENDS)
def test_layer_matches_one_process_however_activations_are_kept(world):
    for num_experts in (5, 2):  # with 2, a rank has no expert
        split, whole = split_and_whole(world, num_experts)
        for run in WAYS_TO_RUN:
            for tokens in ([7, 3, 5], [0, 1, 0]):
                check_step(world, split, whole, functools.partial(split, run=run), tokens)


@on_ranks(2, backends=BACKENDS)
def test_layer_compiles_to_one_graph(world):
    split, whole = split_and_whole(world, num_experts=3, num_layers=1)
    compiled = torch.compile(split, fullgraph=True, dynamic=True)
    check_step(world, split, whole, compiled, [7, 3])
    with torch.compiler.set_stance("fail_on_recompile"):
        check_step(world, split, whole, compiled, [4, 30])


@on_ranks(2, backends=BACKENDS)
def test_ranks_may_compile_different_graphs(world):
    split, whole = split_and_whole(world, num_experts=3)
    compiled = torch.compile(split, fullgraph=True, backend="aot_eager")
    check_step(world, split, whole, compiled, [1, 0])
    check_step(world, split, whole, functools.partial(compiled, run=WAYS_TO_RUN[2]), [3, 0])


@on_ranks(3, backends=BACKENDS)
def test_layer_in_half_precision_and_as_a_copy(world):
    split, whole = split_and_whole(world, num_experts=2, num_layers=1)
    x = world.put(torch.randn(6, HIDDEN))
    expected = whole(x, dense)
    with torch.autocast(world.device.type, torch.bfloat16):
        assert_close(split(x.view(2, 3, HIDDEN)).flatten(0, 1), expected, rtol=0.05, atol=0.05)
    with torch.inference_mode():
        assert_close(copy.deepcopy(split).half()(x.half()), expected.half(), rtol=0.01, atol=0.01)


@on_ranks(2, backends=BACKENDS)
def test_steps_leave_nothing_behind(world):
    """Not even for the cycle collector, and not while the caller keeps the losses."""
    split, _ = split_and_whole(world)
    losses, routes = [], []

    def watch(tensor):
        if tensor.dtype == torch.int32:
            routes.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    def step(number):
        x = world.put(torch.randn(1 + number % 7, HIDDEN)).requires_grad_()
        split(x)  # a forward that no backward follows
        for run in WAYS_TO_RUN:
            split(x, run).sum().backward()

    def count_tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    step(0)
    gc.collect()
    gc.disable()
    with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
        losses.append(split(world.put(torch.randn(5, HIDDEN))).sum())
    assert routes and not any(route.expired() for route in routes)
    losses[0].backward()
    assert all(route.expired() for route in routes)
    before = count_tensors()
    for number in range(10):
        step(number)
    assert count_tensors() == before


@on_ranks(2, backends=BACKENDS)
def test_bad_arguments_leave_the_dispatcher_working(world):
    dispatcher = Dispatcher()
    x, ids, weights = inputs_of(world, CASE)
    rows, handle = start(dispatcher, CASE, x, ids, weights)
    for error, message, call in [
        (TypeError, "x is a list", lambda: dispatcher.dispatch([], ids, weights, 8)),
        (TypeError, "x has dtype torch.float64", lambda: dispatcher.dispatch(x.double(), ids, weights, 8)),
        (TypeError, "topk_weights is a NoneType", lambda: dispatcher.dispatch(x, ids, None, 8)),
        (ValueError, "topk_idx has shape", lambda: dispatcher.dispatch(x, ids[1:], weights, 8)),
        (ValueError, "num_experts is 0", lambda: dispatcher.dispatch(x, ids, weights, 0)),
        (ValueError, "x has shape", lambda: dispatcher.combine(rows[1:], handle)),
        (TypeError, "handle is a NoneType", lambda: dispatcher.combine(rows, None)),
        (ValueError, "has no buffer", lambda: Dispatcher().combine(rows, handle)),
        (ValueError, "num_topk is 9", lambda: MoE(dispatcher, HIDDEN, INTERMEDIATE, 8, 9)),
    ]:
        with pytest.raises(error, match=message):
            call()
    y = dispatcher.combine(rows, handle)
    y.square().sum().backward()
    check_against_one_process(y, x, ids, weights)


def test_importing_is_light():
    code = "import sys, deep_ep_py.nn; print(sorted({'transformers', 'torch._dynamo'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
