"""Times the page-copy kernel within one GPU, with its launch and the wait for it, beside torch's indexed copy.

With TRITON_INTERPRET=1 it runs on the CPU, at a tiny size, to exercise this script; those times mean nothing.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from deep_ep_py.kernels.pages import PageKernels, Runs

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")


def median_secs(run):
    samples = []
    for _ in range(1 if INTERPRETED else 21):
        start = time.perf_counter()
        run()
        if not INTERPRETED:
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def measure(count, page_bytes):
    source = torch.randint(1 << 62, (2 * count, page_bytes // 8), device=DEVICE)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    from_ids, to_ids = (torch.randperm(2 * count)[:count].to(DEVICE) for _ in range(2))
    columns = source.data_ptr(), page_bytes, target.data_ptr(), page_bytes, page_bytes
    copy = PageKernels(DEVICE, "triton").bind(Runs(*np.array(columns)[:, None]))
    ids = from_ids.tolist(), to_ids.tolist()
    torch_secs = median_secs(lambda: expected.index_copy_(0, to_ids, source[from_ids]))
    secs = median_secs(lambda: copy(*ids, 0, count * page_bytes, 0, 0, 1))
    assert torch.equal(target, expected)
    name = f"copying {count} pages of {page_bytes} bytes"
    return {f"{name}, GB/s": count * page_bytes / secs / 1e9, f"{name}, speed-up over torch": torch_secs / secs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    figures = {}
    for sizes in [(2, 1728)] if INTERPRETED else [(1, 65536), (256, 65536), (8192, 65536), (4096, 1728)]:
        figures |= measure(*sizes)
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2))
    for name, value in figures.items():
        print(f"{name}: {value:.2f}")


if __name__ == "__main__":
    main()
