"""Runs the dispatch and combine benchmarks between two hosts of one rank each, over TCP, beside torch + gloo.

The hosts are namespaces on this machine, which takes root. Otherwise the ranks use TCP on loopback.
"""

import sys
from pathlib import Path

import hosts

RUNS = (["low_latency.py", "--tokens", "1", "8", "128"], ["high_throughput.py", "--tokens", "4096"])


def main():
    use_namespaces = hosts.can_make_namespaces()
    print("Between network namespaces." if use_namespaces else "On loopback.", flush=True)
    for script, *tokens in RUNS:
        arguments = [
            str(Path(__file__).with_name(script)),
            "--device",
            "cpu",
            "--shapes",
            "deepseek-v3",
            "gpt-oss-120b",
        ]
        if any(hosts.run_on_hosts([1, 1], [*arguments, *tokens, *sys.argv[1:]], 900, use_namespaces)):
            sys.exit(1)


if __name__ == "__main__":
    main()
