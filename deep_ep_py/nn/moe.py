"""A mixture-of-experts layer whose experts are split over the ranks."""

import torch
from torch import Tensor, nn

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.nn.dispatcher import Dispatcher


class SwiGLU(nn.Module):
    def __init__(self, hidden: int, intermediate: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.gate_up = _new_weight(2 * intermediate, hidden, generator)
        self.down = _new_weight(hidden, intermediate, generator)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = nn.functional.linear(x, self.gate_up).chunk(2, dim=-1)
        return nn.functional.linear(nn.functional.silu(gate) * up, self.down)


class MoE(nn.Module):
    """A softmax router over each token's `num_topk` best of `num_experts` SwiGLU experts.

    Every rank has the `router`, and sees only its own tokens' gradient for it. `experts` maps the ids of this rank's
    experts to modules, whose gradients cover all ranks' tokens. Under one `torch.manual_seed`, the parameters have the
    same names and values for any number of ranks.
    """

    def __init__(self, dispatcher: Dispatcher, hidden: int, intermediate: int, num_experts: int, num_topk: int) -> None:
        super().__init__()
        mine = dispatcher.local_experts(num_experts)
        self.dispatcher, self.num_experts = dispatcher, num_experts
        self.num_topk = check_int("num_topk", num_topk, 1, num_experts)
        self.router = nn.Linear(hidden, num_experts, bias=False)
        seeds = torch.randint(1 << 62, (num_experts,), device="cpu").tolist()
        self.experts = nn.ModuleDict({str(expert): SwiGLU(hidden, intermediate, seeds[expert]) for expert in mine})

    def forward(self, x: Tensor) -> Tensor:
        """[..., hidden] to the same shape. Ranks may have different numbers of tokens, or none."""
        tokens = x.reshape(-1, x.shape[-1])
        scores, topk_idx = self.router(tokens).float().topk(self.num_topk)
        rows, weights, counts, handle = self.dispatcher.dispatch(tokens, topk_idx, scores.softmax(-1), self.num_experts)
        if len(self.experts):
            parts = rows.split(counts.tolist())
            rows = torch.cat([expert(part) for expert, part in zip(self.experts.values(), parts, strict=True)])
        # The cast also keeps ranks agreed under autocast, where a rank without experts has not changed the dtype.
        return self.dispatcher.combine((rows * weights[:, None]).to(x.dtype), handle).view(x.shape)


def _new_weight(num_outputs: int, num_inputs: int, generator: torch.Generator) -> nn.Parameter:
    """Drawn on the CPU, so that the values do not depend on the default device."""
    values = torch.randn(num_outputs, num_inputs, generator=generator, device="cpu") * num_inputs**-0.5
    return nn.Parameter(values.to(torch.get_default_device()))
