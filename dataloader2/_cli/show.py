"""`show`: a few items, as text or as one page that needs no server."""

from __future__ import annotations

import base64
import html
import io
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import Any

from dataloader2._cli.datasets import each_split, fields
from dataloader2._cli.report import Report, UsageError, described, size, table
from datapipes.iter import ImageDecoder

_IN_TERMINAL, _IN_PAGE = 200, 20_000  # characters of a value
_LARGEST_EMBEDDED = 32 << 20
# The policy lets the page load and run nothing, whatever the data holds.
_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; media-src data:; \
style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.4 sans-serif; margin: 2em auto; max-width: 60em; color-scheme: light dark }}
h2 {{ font-size: 1em; border-top: 1px solid #8888; padding-top: 1em }}
th {{ text-align: left; vertical-align: top; padding-right: 2em; font-weight: normal; opacity: .7 }}
td {{ white-space: pre-wrap; overflow-wrap: anywhere }}
img, video {{ max-width: 100%; max-height: 24em }}
</style>
<h1>{title}</h1>
{items}
"""


def _text(value: Any, kind: str | None, limit: int) -> str:
    if isinstance(value, bytes):
        start = value[:limit].decode(errors="replace")
        if kind or "\0" in start or "\ufffd" in start[:-1]:
            return f"{size(len(value))} of {kind or 'binary data'}"
        value = start + "..." * (len(value) > limit)
    text = str(value)
    return text if len(text) <= limit + 3 else f"{text[:limit]}..."


def _element(value: Any, kind: str | None) -> str:
    """A picture is decoded as for training, so the page shows what a model gets."""
    if kind == "image":
        from PIL import Image

        try:
            (pixels,) = ImageDecoder([value], None, max_side=512)
        except (OSError, ValueError) as error:
            return html.escape(described(error))
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "PNG")
        return f'<img alt="" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'
    if kind is not None and len(value) <= _LARGEST_EMBEDDED:
        return f'<{kind} controls src="data:;base64,{base64.b64encode(value).decode()}"></{kind}>'
    return html.escape(_text(value, kind, _IN_PAGE))


def _section(title: str, own: list[tuple[str, Any, str | None]]) -> str:
    rows = "".join(f"<tr><th>{html.escape(name)}<td>{_element(value, kind)}" for name, value, kind in own)
    return f"<h2>{html.escape(title)}</h2><table>{rows}</table>"


def run(options: Namespace) -> Report:
    shown = {}
    facts: list[dict[str, Any]] = []
    for split, info, source in each_split(options):
        if not 0 <= options.start < len(source):
            raise UsageError(f"--start must be from 0 to {len(source) - 1:,}, got {options.start}.")
        for number in range(len(source))[options.start :][: options.items]:
            own = list(fields(source[number], info.format == "images"))
            shown[f"Item {number}" + f" of {split}" * bool(split)] = own
            values = {name: _text(value, kind, _IN_TERMINAL) for name, value, kind in own}
            facts.append({"split": split, "item": number, "fields": values})
    if options.html:
        items = "\n".join(_section(title, own) for title, own in shown.items())
        page = _PAGE.format(title=html.escape(options.path.partition("?")[0].rpartition("@")[2]), items=items)
        Path(options.html).write_text(page, "utf-8", "replace")
        return Report(
            {"items": facts, "html": options.html}, f"Wrote {len(shown):,} items to {options.html}."
        )
    rows = ([(name, text.replace("\n", "\\n")) for name, text in each["fields"].items()] for each in facts)
    text = "\n".join(f"{title}\n{textwrap.indent(table(own), '  ')}" for title, own in zip(shown, rows))
    return Report({"items": facts}, text)
