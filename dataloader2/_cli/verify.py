"""`verify`: reads and decodes every item, and names the bad ones."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tqdm import tqdm

from dataloader2 import DataLoader2, MultiProcessingReadingService
from dataloader2._cli.datasets import each_split, fields
from dataloader2._cli.programs import cores
from dataloader2._cli.report import Report, described
from datapipes import no_global_draws
from datapipes.iter import AudioDecoder, ImageDecoder, IterableWrapper, SampleDecoder, VideoDecoder

# Items for each task: about so many bytes, since a row takes microseconds and a video a second.
_TASK_BYTES, _MOST_ITEMS = 1 << 21, 4096
# Small outputs, since all that matters is that the whole file is decoded. Frames depend on those before
# them, so so many cover all but very long videos.
_DECODERS: dict[str | None, Callable[[list[Any]], Iterable[Any]]] = {
    "image": lambda files: ImageDecoder(files, 32),
    "audio": lambda files: AudioDecoder(files, 8000, max_seconds=24 * 3600),
    "video": lambda files: VideoDecoder(files, 256, 8),
    None: SampleDecoder,
}


def _failures(kind: str | None, files: list[Any]) -> Iterator[tuple[int, Exception]]:
    done = 0
    while done < len(files):
        try:
            for _ in _DECODERS[kind](files[done:]):
                done += 1
        except ImportError:
            raise
        except Exception as error:
            yield done, error
            done += 1


def _undecodable(numbers: range, items: list[Any], paths: bool) -> list[tuple[int, str]]:
    by_kind, faults = defaultdict[str | None, list[Any]](list), {}
    for number, item in zip(numbers, items):
        for name, value, kind in fields(item, paths):
            if kind is not None:
                by_kind[kind].append((number, name, value))
            elif isinstance(value, bytes) and isinstance(item, Mapping):  # `decode` goes by the extension
                by_kind[None].append(
                    (number, name, {str(item.get("path")) if name == "bytes" else name: value})
                )
    for kind, found in by_kind.items():
        for place, error in _failures(kind, [file for _, _, file in found]):
            number, name, _ = found[place]
            faults[number] = f"field {name!r}: {type(error).__name__}: {error}"
    return sorted(faults.items())


@no_global_draws
def _faults(source: Any, paths: bool, numbers: range) -> list[tuple[int, str]]:
    try:
        items = source.__getitems__(numbers)
    except Exception as error:
        if len(numbers) == 1:
            return [(numbers[0], described(error))]
        half = len(numbers) // 2
        return _faults(source, paths, numbers[:half]) + _faults(source, paths, numbers[half:])
    return _undecodable(numbers, items, paths)


def run(options: Namespace) -> Report:
    bad, total = [], 0
    for split, info, source in each_split(options):
        count, places = len(source), DataLoader2(source)
        step = max(1, min(_MOST_ITEMS, _TASK_BYTES * count // max(1, info.bytes)))
        tasks = [range(start, min(start + step, count)) for start in range(0, count, step)]
        pipe = (
            IterableWrapper(tasks)
            .sharding_filter()
            .map(functools.partial(_faults, source, info.format == "images"))
        )
        service = MultiProcessingReadingService(options.workers or cores())
        progress = tqdm(
            desc=split or "Verifying", total=count, unit=" items", delay=1, leave=False, disable=None
        )
        with DataLoader2(pipe, reading_service=service) as loader, progress:
            for faults, numbers in zip(loader, tasks):
                progress.update(len(numbers))
                for number, error in faults:
                    place = places.locate(number)[0][0]
                    bad.append(
                        {
                            "split": split,
                            "item": number,
                            "file": place.file,
                            "index": place.index,
                            "error": error,
                        }
                    )
        total += count
    lines = [f"{each['file']}, index {each['index']}: {each['error']}" for each in bad]
    lines.append(f"{len(bad):,} of {total:,} items are bad." if bad else f"All {total:,} items are sound.")
    return Report({"items": total, "bad": bad}, "\n".join(lines), bool(bad))
