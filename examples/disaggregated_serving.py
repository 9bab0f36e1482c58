"""Prefills prompts in one job and decodes them in another. The KV cache is pushed a layer at a time, during prefill.

    python examples/disaggregated_serving.py
    python examples/disaggregated_serving.py --ranks 2      each job splits its experts over two processes

The jobs share no process group: a pipe carries an address, tickets and first tokens. The decode job then generates
from the prompts by itself, and the program exits with 1 unless the tokens are exactly the same.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import transformers

import deep_ep_py
from deep_ep_py.kv import CacheGroup, KVCache, KVExchange, PagePool

PROMPTS = ["Why is the sky blue? Answer in one sentence.", "What is the capital of Norway?"]
BLOCK_TOKENS, NUM_PAGES, TIMEOUT_SECS = 16, 128, 600


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompts", nargs="+", default=PROMPTS)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--ranks", type=int, default=1, help="processes in each job; they take the prompts in turn")
    args = parser.parse_args(arguments)
    if args.ranks < 1 or len(args.prompts) % args.ranks or args.max_new_tokens < 2:
        parser.error("--ranks must divide the number of prompts, and --max-new-tokens must be at least 2")
    return args


def paged_cache(model):
    """A group for the full-attention layers, and one for each size of sliding window. They share a pool."""
    config = model.config
    windows = [getattr(layer, "sliding_window", None) for layer in transformers.DynamicCache(config=config).layers]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shape = torch.Size([2, BLOCK_TOKENS, config.num_key_value_heads, head_dim])
    page_bytes = max(map(windows.count, windows)) * shape.numel() * model.dtype.itemsize
    pool, groups = PagePool(NUM_PAGES * page_bytes, page_bytes, model.device), []
    for window in dict.fromkeys(windows):
        tensors = iter(pool.views([shape] * windows.count(window), model.dtype))
        layers = [next(tensors) if each == window else None for each in windows]
        groups.append(CacheGroup(layers, BLOCK_TOKENS, window=window))
    return KVCache(groups, pool=pool, null_block=0)


def slots_of(blocks, layer):
    """The layer's tensor, and the page and the row of each token. Those before a window are in the null block."""
    tokens = torch.arange(blocks.num_tokens)
    for group, table in zip(blocks.cache.groups, blocks.tables, strict=True):
        if group.layers[layer] is not None:
            return group.layers[layer], torch.tensor(table)[tokens // BLOCK_TOKENS], tokens % BLOCK_TOKENS


class SendingCache(transformers.DynamicCache):
    """Writes each layer's keys and values to their pages as the model makes them, and lets them go."""

    def __init__(self, config, blocks, transfer):
        super().__init__(config=config)
        self.blocks, self.transfer = blocks, transfer

    def update(self, keys, values, layer, *args, **keywords):
        if not self.get_seq_length(layer):  # a rank that waits for the others runs further steps
            tensor, pages, rows = slots_of(self.blocks, layer)
            tensor[pages, :, rows] = torch.cat([keys, values]).permute(2, 0, 1, 3)
            self.transfer.layer_done(layer)
        return super().update(keys, values, layer, *args, **keywords)


def received_cache(config, blocks):
    cache = transformers.DynamicCache(config=config)
    for layer in range(config.num_hidden_layers):
        tensor, pages, rows = slots_of(blocks, layer)
        cache.update(*tensor[pages, :, rows].permute(1, 2, 0, 3).contiguous().split(1), layer)
    return cache


def generate(model, tokens, count, cache=None):
    inputs = torch.tensor([tokens], device=model.device)
    settings = {"do_sample": False, "synced_gpus": dist.is_initialized(), "attention_mask": torch.ones_like(inputs)}
    return model.generate(inputs, max_new_tokens=count, cache=cache, **settings)[0, len(tokens) :].tolist()


def prefill(args, model, exchange, pipe, texts):
    exchange.connect(pipe.recv())
    for _ in texts:
        prompt, ticket = pipe.recv()
        with exchange.cache.allocate(len(prompt)) as blocks:
            transfer = exchange.push(ticket, blocks, layerwise=True)
            pipe.send(generate(model, prompt, 1, SendingCache(model.config, blocks, transfer)))
            transfer.wait()


def decode(args, model, exchange, pipe, texts):
    pipe.send(exchange.address)
    tokenizer, differs = transformers.AutoTokenizer.from_pretrained(args.model), False
    for text in texts:
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer(text, add_special_tokens=not tokenizer.chat_template).input_ids
        with exchange.cache.allocate(len(prompt)) as blocks:
            transfer = exchange.reserve(blocks)
            pipe.send((prompt, transfer.ticket))
            tokens = pipe.recv()
            transfer.wait()
            rest = generate(model, prompt + tokens, args.max_new_tokens - 1, received_cache(model.config, blocks))
        ends = torch.tensor(model.generation_config.eos_token_id or []).reshape(-1).tolist()
        tokens += [] if tokens[0] in ends else rest
        is_same = tokens == generate(model, prompt, args.max_new_tokens)
        differs |= not is_same
        answer = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        print(
            f"{len(prompt)} tokens came as {transfer.num_blocks} blocks ({transfer.num_bytes:,} bytes). The next "
            f"{len(tokens)} {'are the same as' if is_same else 'DIFFER from'} the undivided model's: {answer!r}\n",
            end="",
            flush=True,
        )
    return differs


def run_rank(job, rank, args, pipe, folder):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    transformers.logging.disable_progress_bar()
    config = None
    if args.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(args.ranks))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(init_method=f"file://{folder}/{job.__name__}", rank=rank, world_size=args.ranks)
        deep_ep_py.nn.register_with_transformers()
        sizes = {"fsdp_size": args.ranks, "ep_size": args.ranks}  # each rank has its own prompt
        config = transformers.distributed.DistributedConfig(**sizes, ep_implementation="deep_ep")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, distributed_config=config)
    with KVExchange(paged_cache(model), timeout=TIMEOUT_SECS) as exchange:
        has_failed = job(args, model, exchange, pipe, args.prompts[rank :: args.ranks])
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    sys.exit(bool(has_failed))


def main(arguments=None):
    args, context = parse_arguments(arguments), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        running = [
            context.Process(target=run_rank, args=(job, rank, args, pipe, folder), daemon=True)
            for rank in range(args.ranks)
            for job, pipe in zip((prefill, decode), context.Pipe(), strict=True)
        ]
        processes = list(running)
        for process in processes:
            process.start()
        while running and not any(process.exitcode for process in processes):
            multiprocessing.connection.wait([process.sentinel for process in running])
            running = [process for process in running if process.is_alive()]
        for process in running:
            process.kill()
    return int(any(process.exitcode for process in processes))


if __name__ == "__main__":
    sys.exit(main())
