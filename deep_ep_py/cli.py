"""The `deep-ep` command. It exits with 0 if all is well, 1 if a result is wrong, and 2 if it could not run."""

import argparse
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
    try:
        is_well = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as when `head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, OSError, ImportError, ExchangeError) as error:
        print("deep-ep:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    return 0 if is_well else 1


def _report(args: argparse.Namespace) -> bool:
    from deep_ep_py.trace.report import report

    report(args.source, args.only, args.html, args.perfetto)
    return True


def _replay(args: argparse.Namespace) -> bool:
    from deep_ep_py.trace.replay import replay

    manner = {"is_paced": args.pace == "recorded", "is_checked": not args.no_check, "device": args.device}
    return replay(args.source, args.only, **manner, **_settings(args, "link", "kernels", "trace_dir"))


def _settings(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="deep-ep", description="Checks an installation, and explains recorded runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    exchange = argparse.ArgumentParser(add_help=False)
    exchange.add_argument("--device", choices=["cpu", "cuda"], help="where the tensors live")
    exchange.add_argument("--link", choices=CHOICES["link"], help="the link between all ranks")
    exchange.add_argument("--kernels", choices=CHOICES["kernels"], help="the kernel set")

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
    replay.set_defaults(run=_replay)
    return parser
