"""The arguments of every command. Only the command that runs is imported, and torch with it."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import sys
from collections.abc import Sequence

from dataloader2._cli.report import Report, UsageError, described, printable


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def _option(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, as in dtype=uint16, got {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dataloader2",
        description="Look at datasets, saved states and your own pipelines.",
        epilog="The exit status is 1 if a fault was found, and 2 if the call was wrong.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        return own

    def on_data(name: str, summary: str) -> argparse.ArgumentParser:
        own = command(name, summary)
        own.add_argument("path", metavar="PATH", help="a file, a folder, a pattern or a URL")
        own.add_argument("--split", help="one of the folder's splits; by default each of them")
        own.add_argument(
            "--set",
            type=_option,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="an argument of the source, such as dtype=uint16; the value is JSON or plain text",
        )
        return own

    def on_program(name: str, summary: str) -> argparse.ArgumentParser:
        own = command(name, summary)
        own.add_argument(
            "program", metavar="FILE.py:NAME", help="a pipe, dataset or loader, or a function that makes one"
        )
        return own

    on_data("info", "Give a dataset's format, splits, size and fields, and the Python that reads it.")
    show = on_data("show", "Show a few items.")
    show.add_argument("--items", type=_positive, default=5, help="how many (default: 5)")
    show.add_argument("--start", type=int, default=0, help="the number of the first (default: 0)")
    show.add_argument("--html", metavar="FILE", help="write a page with their pictures, sounds and text")
    verify = on_data("verify", "Read and decode everything, and name each bad item.")
    verify.add_argument("--workers", type=_positive, help="how many processes (default: one for each core)")
    on_data("index", "Store the indexes beside the data, so that no machine has to scan it.")
    state = command("state", "Say where a saved state stands, and on which ranks it loads.")
    state.add_argument(
        "file", metavar="FILE", help="JSON, or a checkpoint from torch.save that holds a state"
    )
    check = on_program("check", "Run your data code beside a plain loop and on each service, and resume it.")
    check.add_argument("--batches", type=_positive, default=32, help="to compare in each epoch (default: 32)")
    bench = on_program("bench", "Try services and worker counts, and show the slow stage.")
    bench.add_argument("--seconds", type=float, default=2.0, help="for each trial (default: 2)")
    cache = command("cache", "List what this machine's cache holds.")
    cache.add_argument("--clear", action="store_true", help="empty it")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what users' code prints is no part of the result
            report: Report = importlib.import_module(f"dataloader2._cli.{options.command}").run(options)
    except UsageError as error:
        print(printable(f"dataloader2 {options.command}: {error}"), file=sys.stderr)
        return 2
    except (OSError, ValueError, ImportError) as error:
        hint = "\nHere, pass an argument as --set NAME=VALUE." * ("set" in options and "=" in str(error))
        report = Report({"error": described(error)}, described(error) + hint, fault=True)
    print(json.dumps(report.facts, indent=2, default=str) if options.json else printable(report.text))
    return int(report.fault)
