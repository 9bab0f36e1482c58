"""Models' shapes, and routings for them."""

from typing import NamedTuple

import torch

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Shape(NamedTuple):
    hidden: int
    num_topk: int
    num_experts: int


SHAPES = {
    "deepseek-v3": Shape(7168, 8, 256),
    "kimi-k2": Shape(7168, 8, 384),
    "qwen3-235b": Shape(4096, 8, 128),
    "gpt-oss-120b": Shape(2880, 4, 128),
    "mixtral-8x7b": Shape(4096, 2, 8),
    "granite-1b": Shape(1024, 8, 32),
}

_TEXT = (
    "A lighthouse keeper logs the weather four times a day. On calm nights she reads about prime numbers, and on rough "
    "ones she trims the wick and listens for the bell on the reef. def mean(values): return sum(values) / len(values). "
    "Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung. The invoice totals $1,284.50, due on 3 March. "
)


def random_routings(shape, num_tokens, count):
    """`count` pairs of ids and weights, each [T, K]."""
    picks = [torch.rand(num_tokens, shape.num_experts).topk(shape.num_topk) for _ in range(count)]
    return [(ids, scores.softmax(1)) for scores, ids in picks]


def granite_routings():
    """The picks of each of the real model's layers on a text: ids and weights, each [layers, tokens, K]."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    picks = []
    for layer in model.model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, args: picks.append(args[1:]))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(GRANITE)(3 * _TEXT, return_tensors="pt"))
    ids, weights = map(torch.stack, zip(*picks, strict=True))
    return ids, weights.float()
