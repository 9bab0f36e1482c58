"""Generates text with a mixture-of-experts model whose experts are split over the ranks. Each has its own prompt.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/moe_decode.py

It then runs the whole model in one process, and exits with 1 unless the logits agree within bfloat16 rounding. How
large that is depends on the model, as rounding also tips a router's close calls. So it is measured: the split model
must be about as near to the whole model in float32 as the whole model in bfloat16 is.
"""

import argparse
import sys
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule

import deep_ep_py.nn

PROMPTS = ["Why is the sky blue? Answer in one sentence.", "What is the capital of Norway?"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompts", nargs="+", default=PROMPTS, help="the ranks take these in turn")
    parser.add_argument("--max-new-tokens", type=int, nargs="+", default=[64], help="the ranks take these in turn")
    parser.add_argument("--calls", choices=["low-latency", "high-throughput"], default="low-latency")
    parser.add_argument("--tolerance", type=float, default=2, help="the error allowed, as a multiple of one process's")
    return parser.parse_args()


def encode(tokenizer, prompt):
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").input_ids


def load_split(name, num_ranks):
    # fsdp_size is how transformers says that each rank has a batch of its own.
    config = transformers.distributed.DistributedConfig(
        fsdp_size=num_ranks, ep_size=num_ranks, ep_implementation="deep_ep"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, distributed_config=config)
    for module in model.modules():
        if isinstance(module, FSDPModule):  # gather the dense weights once, not for every token
            module.set_reshard_after_forward(False, recurse=False)
    return model


@torch.no_grad()
def errors_of(name, tokens, logits):
    """The error of `logits` [steps, vocabulary], which chose the last `steps` of `tokens`, and that of one process.

    Each is the root-mean-square difference from the float32 logits, as a share of their spread.
    """
    whole = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(tokens.device)
    rounded = whole(tokens[:, :-1]).logits[0, -len(logits) :]
    exact = whole.float()(tokens[:, :-1]).logits[0, -len(logits) :]
    return [((each - exact).square().mean() / exact.var(dim=1).mean()).sqrt().item() for each in (logits, rounded)]


def main():
    args = parse_arguments()
    dist.init_process_group()
    rank, num_ranks = dist.get_rank(), dist.get_world_size()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompts = [encode(tokenizer, prompt) for prompt in args.prompts]

    # The low-latency calls need a limit on a batch's tokens that all ranks know.
    limit = max(prompt.numel() for prompt in prompts) if args.calls == "low-latency" else None
    deep_ep_py.nn.register_with_transformers(max_inference_tokens=limit)
    model = load_split(args.model, num_ranks)

    prompt, start = prompts[rank % len(prompts)].to(model.device), time.perf_counter()
    output = model.generate(
        prompt,
        max_new_tokens=args.max_new_tokens[rank % len(args.max_new_tokens)],
        do_sample=False,
        synced_gpus=True,  # a rank whose text has ended goes on running its experts for the others
        output_logits=True,
        return_dict_in_generate=True,
    )
    secs = time.perf_counter() - start

    errors = errors_of(args.model, output.sequences, torch.cat(output.logits))
    new_tokens = output.sequences[0, prompt.numel() :]
    text = tokenizer.decode(new_tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    reports = [None] * num_ranks
    dist.all_gather_object(reports, (len(new_tokens), text, *errors))
    dist.barrier()  # gloo's threads abort the process if they still hold a tensor when Python exits
    dist.destroy_process_group()
    if rank == 0:
        for number, (steps, text, error, rounding) in enumerate(reports):
            print(f"rank {number}: {steps} tokens, logits off by {error:.1%} (one process: {rounding:.1%}): {text!r}")
        print(f"{secs:.1f} s through the {args.calls} calls")
        if not all(error <= args.tolerance * rounding for _, _, error, rounding in reports):
            sys.exit(f"The logits are off by more than {args.tolerance} times one process's rounding.")


if __name__ == "__main__":
    main()
