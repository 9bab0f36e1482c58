"""A real model with its experts split over the ranks, beside transformers' own exchanges and beside one process.

The ranks share each batch, as transformers' `all_reduce` needs. A decode step is one forward with a KV cache and its
argmax, and all contenders step through the same text. Each first picks the settings that make it fastest.
"""

import copy
import functools
import os
import time

import harness
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from workloads import GRANITE

import deep_ep_py.nn

OURS, ONE_THREAD, ALL_THREADS = "deep_ep_py", "one process", "one process, all cores"
SUBJECTS = "rain tides ice wind fire magnets cells seeds roads clocks kites yeast radar sonar ink maps"
TRAINING_SHAPE = 2, 128


class Contender:
    """A model and its settings. `model` is None on a rank that takes no part."""

    def __init__(self, model, num_threads):
        self.model, self.num_threads = model, num_threads
        self.experts, self.uses_onednn = "auto", True

    def configure(self, experts, uses_onednn):
        self.experts, self.uses_onednn = experts, uses_onednn

    def __call__(self, work, *args):
        if self.model is None:
            return None
        if self.model.config._experts_implementation != self.experts:
            self.model.set_experts_implementation(self.experts)
        torch.set_num_threads(self.num_threads)
        torch.backends.mkldnn.enabled = self.uses_onednn
        return work(self.model, *args)


def in_memory(model, copies):
    """Moves the weights out of the file's mapping, which is slower to read. Models with one `copies` share them."""
    for name, parameter in model.named_parameters():
        local = parameter._local_tensor if isinstance(parameter, DTensor) else parameter
        if name not in copies:
            copies[name] = local.detach().clone()
        local.data = copies[name]
    return model


def load_contenders(name, ranks):
    os.environ.setdefault("LOCAL_RANK", str(ranks.device.index or 0))
    deep_ep_py.nn.register_with_transformers(OURS)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.bfloat16)
    contenders, shards = {}, {}
    for exchange in (OURS, "all_to_all", "all_reduce"):
        config = transformers.distributed.DistributedConfig(
            tp_size=ranks.size, tp_plan={}, ep_size=ranks.size, ep_implementation=exchange
        )
        contenders[exchange] = Contender(in_memory(load(distributed_config=config), shards), torch.get_num_threads())
    whole = in_memory(load().to(ranks.device), {}) if ranks.rank == 0 else None
    contenders[ONE_THREAD] = Contender(whole, 1)
    if ranks.device.type == "cpu":
        contenders[ALL_THREADS] = Contender(whole, len(os.sched_getaffinity(0)))
    return contenders


class Decoding:
    """Steps through `text` [batch, tokens] from the end of its prompt, again and again."""

    def __init__(self, text, prompt_length, prompt_cache):
        self.tokens, self.prompt_cache = text[:, prompt_length:].split(1, dim=1), prompt_cache
        self.position, self.cache = 0, None

    @torch.no_grad()
    def __call__(self, model, _):
        if self.position == 0:
            self.cache = copy.deepcopy(self.prompt_cache)
        model(self.tokens[self.position], cache=self.cache).logits.argmax(-1)
        self.position = (self.position + 1) % len(self.tokens)


def generate(model, prompts, num_tokens):
    return model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        min_new_tokens=num_tokens,
        max_new_tokens=num_tokens,
        do_sample=False,
    )


def pick_settings(contender, work, choices):
    """Tries each (experts implementation, whether oneDNN is on) for a few steps, and keeps the fastest."""
    secs = torch.zeros(len(choices), 4)
    for choice, settings in enumerate(choices):
        contender.configure(*settings)
        work.position = 0
        for step in range(secs.shape[1]):
            start = time.perf_counter()
            contender(work, step)
            secs[choice, step] = time.perf_counter() - start
    dist.all_reduce(secs, dist.ReduceOp.MAX)
    contender.configure(*choices[secs[:, 1:].median(1).values.argmin()])
    work.position = 0


def time_decoding(ranks, contenders, prompts):
    ours = contenders[OURS]
    ours.configure("auto", True)
    text = ours(generate, prompts, ranks.args.tokens)
    with torch.no_grad():
        cache = ours.model(prompts).cache
    choices = [("auto", True), ("eager", True)]
    if ranks.device.type == "cpu" and len(prompts) == 1:  # torch's own kernel beats oneDNN's only on a single row
        choices += [("auto", False), ("eager", False)]
    works = {name: Decoding(text, prompts.shape[1], cache) for name in contenders}
    for name, contender in contenders.items():
        pick_settings(contender, works[name], choices)
        if ranks.rank == 0:
            print(f"batch {len(prompts)}, {name}: {contender.experts} experts, oneDNN {contender.uses_onednn}")
    return ranks.time({name: functools.partial(contender, works[name]) for name, contender in contenders.items()})


def share_of_same_text(ranks, contenders, prompt):
    """The share of the contenders whose own greedy text, with the settings that were timed, is that of one process."""
    texts = {name: contender(generate, prompt, ranks.args.tokens) for name, contender in contenders.items()}
    share = [ranks.rank == 0 and sum(text.equal(texts[ONE_THREAD]) for text in texts.values()) / len(texts)]
    dist.broadcast_object_list(share)
    return share[0]


def train(model, batch, _):
    model.train()
    model(batch, labels=batch, use_cache=False).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-6, foreach=False).step()
    model.zero_grad()


def time_training(ranks, contenders, batch):
    for contender in contenders.values():
        contender.configure("auto", True)
    return ranks.time({name: functools.partial(each, train, batch) for name, each in contenders.items()}, turns=1)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 16], help="batch sizes to decode, up to 16")
    parser.add_argument("--tokens", type=int, default=24, help="tokens to generate")
    parser.add_argument("--no-training", action="store_true")
    parser.set_defaults(seconds=6)
    args = parser.parse_args()
    ranks = harness.Ranks(args)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    contenders = load_contenders(args.model, ranks)

    questions = [tokenizer(f"Here is a short account of {each}, and of how they work.") for each in SUBJECTS.split()]
    length = min(len(question.input_ids) for question in questions)
    prompts = torch.tensor([question.input_ids[-length:] for question in questions], device=ranks.device)
    results, targets = {}, []
    for size in args.batches:
        timings = results[f"decode step, batch {size}"] = time_decoding(ranks, contenders, prompts[:size])
        if size == 1:
            for peer, least in (("all_to_all", 2), ("all_reduce", 1), (ONE_THREAD, 1)):
                targets.append((f"tokens per second over {peer}", harness.speedup(timings, peer), least))
            targets.append(("share with the same greedy text", share_of_same_text(ranks, contenders, prompts[:1]), 1))
    if not args.no_training:
        rows, columns = TRAINING_SHAPE
        batch = prompts.flatten().repeat(rows * columns)[: rows * columns].view(rows, columns)
        results[f"training step, {rows} x {columns} tokens"] = time_training(ranks, contenders, batch)
    ranks.finish(results, targets)


if __name__ == "__main__":
    main()
