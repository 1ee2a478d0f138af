"""`info`: what a dataset is."""

from __future__ import annotations

import ast
from argparse import Namespace
from typing import Any, cast

from dataloader2._cli.datasets import each_split
from dataloader2._cli.report import Report, size, table


def _amounts(facts: dict[str, Any]) -> str:
    files = f"{facts['files']:,} file{'s' * (facts['files'] != 1)}"
    return f"{facts['items']:,} items in {files}, {size(facts['bytes'])}"


def _with_arguments(code: str, arguments: dict[str, Any]) -> str:
    call = cast(ast.Call, ast.parse(code, mode="eval").body)
    given = {name: ast.Constant(value) for name, value in arguments.items() if name != "storage_options"}
    keywords = {each.arg: each.value for each in call.keywords} | given  # storage_options may hold secrets
    return ast.unparse(ast.Call(call.func, call.args, [ast.keyword(*each) for each in keywords.items()]))


def run(options: Namespace) -> Report:
    parts = {split: (info, source) for split, info, source in each_split(options)}
    amounts = {
        split: {"files": len(info.files), "items": len(source), "bytes": info.bytes}
        for split, (info, source) in parts.items()
    }
    total = {key: sum(each[key] for each in amounts.values()) for key in ("files", "items", "bytes")}
    splits = {split: each for split, each in amounts.items() if split}
    info, source = parts.get("train") or next(iter(parts.values()))
    code, types = _with_arguments(info.code, dict(options.set)), source.fields()
    rows = [
        ("Format", info.format),
        ("Size", _amounts(total)),
        *(("Split", f"{split}: {_amounts(each)}") for split, each in splits.items()),
        *(("Field", f"{name}: {kind}") for name, kind in types.items()),
        ("Read it", code),
    ]
    return Report(
        {"format": info.format, **total, "splits": splits, "fields": types, "code": code}, table(rows)
    )
