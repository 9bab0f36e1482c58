"""The `deep-ep` command. It exits with 0 if all is well, 1 if a result is wrong, and 2 if it could not run."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deep_ep_py.errors import ExchangeError
from deep_ep_py.options import CHOICES
from deep_ep_py.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log may hold what the locale cannot print
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        is_well = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as when `head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)  # to end a progress bar's line
        return 130
    except (ValueError, TypeError, OSError, ImportError, ExchangeError) as error:
        print("deep-ep:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    return 0 if is_well else 1


def _check(args: argparse.Namespace) -> bool:
    from deep_ep_py.check import check

    return check(args.ranks, args.device, **_settings(args, "link", "kernels"))


def _report(args: argparse.Namespace) -> bool:
    from deep_ep_py.trace.report import report

    report(args.source, args.only, args.html, args.perfetto)
    return True


def _replay(args: argparse.Namespace) -> bool:
    from deep_ep_py.trace.replay import replay
    from deep_ep_py.trace.replay.mooncake import CacheShape

    manner = {"is_paced": args.pace == "recorded", "is_checked": not args.no_check, "device": args.device}
    shape = CacheShape(**_settings(args, "layers", "token_bytes", "block_tokens", "cache_tokens"))
    return replay(
        args.source, args.only, cache_shape=shape, **manner, **_settings(args, "link", "kernels", "trace_dir")
    )


def _settings(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="deep-ep", description="Checks an installation, and explains recorded runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    exchange = argparse.ArgumentParser(add_help=False)
    exchange.add_argument("--device", choices=["cpu", "cuda"], help="where the tensors live")
    exchange.add_argument("--link", choices=CHOICES["link"], help="the link between all ranks")
    exchange.add_argument("--kernels", choices=CHOICES["kernels"], help="the kernel set")

    about = "run a checked dispatch and combine, and time each pair's link; under torchrun, on the whole cluster"
    check = commands.add_parser("check", parents=[exchange], help=about, description=about)
    check.add_argument("--ranks", metavar="N", type=int, help="how many to start on this host (2)")
    check.set_defaults(run=_check)

    logs = argparse.ArgumentParser(add_help=False)
    logs.add_argument("source", metavar="DIR", type=Path, help="the folder that DEEP_EP_TRACE_DIR named, or one file")
    logs.add_argument("--run", dest="only", metavar="NAME", help="only the runs whose names contain this")

    trace = commands.add_parser("trace", help="report on, or replay, what DEEP_EP_TRACE_DIR recorded")
    actions = trace.add_subparsers(required=True, metavar="ACTION")

    about = "print latencies, expert skew, KV rates and the rank that others wait for"
    report = actions.add_parser("report", parents=[logs], help=about, description=about)
    report.add_argument("--html", metavar="FILE", type=Path, help="also write one self-contained page")
    report.add_argument("--perfetto", metavar="FILE", type=Path, help="also write a timeline for ui.perfetto.dev")
    report.set_defaults(run=_report)

    about = "repeat the recorded operations with generated data, check the results, and compare the times"
    replay = actions.add_parser("replay", parents=[logs, exchange], help=about, description=about)
    replay.add_argument("--pace", choices=["full", "recorded"], default="full", help="default: full speed")
    replay.add_argument("--no-check", action="store_true", help="only time the operations")
    replay.add_argument("--record", dest="trace_dir", metavar="DIR", help="record the replay itself in this folder")
    cache = replay.add_argument_group("if DIR is a file of Mooncake requests")
    for name, meaning in (
        ("layers", "the model's layers (4)"),
        ("token_bytes", "a token's bytes in one layer (1152)"),
        ("block_tokens", "the tokens in a block (64)"),
        ("cache_tokens", "the tokens that each job's cache holds (262144)"),
    ):
        cache.add_argument(f"--kv-{name.replace('_', '-')}", dest=name, metavar="N", type=int, help=meaning)
    replay.set_defaults(run=_replay)
    return parser
