"""Dispatch and combine for autograd and `torch.compile`, a layer built on them, and a plug-in for transformers."""

from deep_ep_py import extras
from deep_ep_py.nn.dispatcher import Dispatched, Dispatcher
from deep_ep_py.nn.moe import MoE
from deep_ep_py.options import Options

__all__ = ["Dispatched", "Dispatcher", "MoE", "register_with_transformers"]


def register_with_transformers(
    name: str = "deep_ep", *, max_inference_tokens: int | None = None, options: Options | None = None
) -> None:
    """Makes `DistributedConfig(ep_implementation=name)` send a model's tokens through this library.

    Without gradients, ranks that share a small batch use the low-latency calls. Ranks with batches of their own do not
    know each other's sizes, so they use them only with `max_inference_tokens`: the most tokens that a batch will have
    without gradients, prompts included. The settings hold for the models that are loaded afterwards.
    """
    extras.require("transformers", "register_with_transformers")
    from deep_ep_py.nn import transformers_plugin  # transformers is slow to import

    transformers_plugin.register(name, max_inference_tokens, options)
