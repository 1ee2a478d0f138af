"""Models, as in stage_models.py, of the pipelines that read the files of test/released/inputs.py."""

import bz2
import gzip
import json as json_module
import lzma
import tarfile
import zipfile
from operator import itemgetter
from pathlib import Path

from released.inputs import FILES
from stage_models import chunks, flat, in_turns, model


def paths(extension):
    return [f"data/{extension}/{number}.{extension}" for number in range(FILES)]


def lines_of(path):
    return Path(path).read_text().splitlines()


def keys_of(number):
    return [10 * number + row for row in range(2 + number % 2)]


def zipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@model()
def paragraphs(share):
    return [
        (path, text) for path in share(paths("md")) for text in Path(path).read_text().strip().split("\n\n")
    ]


@model(same_values=False)
def csv(share):
    rows = [line.split(",") for path in share(paths("txt")) for line in lines_of(path)]
    records = [
        dict(zip("fr", line.split(","))) for path in share(paths("csv")) for line in lines_of(path)[1:]
    ]
    return list(zip(rows, records))


@model()
def json(share):
    documents = [json_module.loads(Path(path).read_text()) for path in share(paths("json"))]
    records = [json_module.loads(line) for path in share(paths("jsonl")) for line in lines_of(path)]
    intact = [int(line) for path in share(paths("broken")) for line in lines_of(path) if line != "{"]
    return chunks(documents + in_turns(records, intact), 2)


@model()
def tfrecord(share):
    return [{"x": [key]} for number in share(range(FILES)) for key in keys_of(number)]


def rows_by_row_group(share, column):
    from pyarrow.parquet import ParquetFile

    files = [ParquetFile(path) for path in sorted(Path("data/parquet").iterdir())]
    groups = [
        file.read_row_group(number, [column]) for file in files for number in range(file.num_row_groups)
    ]
    return flat(group.to_pylist() for group in share(groups))


@model()
def parquet_row_groups(share):
    return rows_by_row_group(share, "x")


@model()
def parquet_sharded_after(share):
    return rows_by_row_group(share, "y")


@model(view=itemgetter("__key__", ".cls", ".ppm"))
def webdataset(share):
    samples = []
    for path in share(paths("tar")):
        with tarfile.open(path) as archive:
            for label, image in chunks(archive.getnames(), 2):
                pixel = archive.extractfile(image).read()[-3:]
                key = f"{path}/{label.removesuffix('.cls')}"
                samples.append((key, int(archive.extractfile(label).read()), [[[value]] for value in pixel]))
    return samples


@model(same_values=False)
def zip_and_rar(share):
    members = [
        (f"{path}/{name}", data) for path in share(paths("zip")) for name, data in zipped(path).items()
    ]
    return [((name, data.decode()), data) for name, data in members]  # the RAR files hold the same members


@model()
def compressed(share):
    def read(module, extension):
        return [
            (path.removesuffix(f".{extension}"), module.decompress(Path(path).read_bytes()))
            for path in share(paths(extension))
        ]

    whole = [(path, gzip.decompress(Path(path).read_bytes())) for path in share(paths("gz"))]
    pieces = [(path, bytes(piece)) for path, data in whole for piece in chunks(data, 5)]
    return chunks(in_turns(pieces, whole, read(bz2, "bz2"), read(lzma, "xz")), 2)


@model()
def saving(share):
    return [(f"saved/{n}", str(n)) for n in in_turns(share(range(6)), share(range(10, 16)))]


@model()
def disk_cache(share):
    return [
        (f"cache/{name}", data.decode())
        for path in share(paths("zip"))
        for name, data in zipped(path).items()
    ]


@model()
def fsspec(share):
    return [(path, line) for path in share(paths("txt")) for line in lines_of(path)]


@model()
def http(share):
    texts = [Path(path).read_bytes() for path in paths("txt")]
    lines = [line for text in share(texts) for line in text.splitlines()]
    return lines + [(f"URL/bucket/{number}.txt", texts[number]) for number in share(range(4))]


@model()
def token_source(share):
    texts = [Path(path).read_bytes() for path in paths("txt")]
    windows = [list(text[start : start + 4]) for text in texts for start in range(0, len(text) - 3, 3)]
    return chunks(share(windows), 2)


@model()
def jsonl_source(share):
    lines = [line for path in paths("broken") for line in lines_of(path)]
    return [int(line) for line in share(lines) if line != "{"]


@model()
def tar_source(share):
    return share([str(key) for number in range(FILES) for key in keys_of(number)])


@model()
def image_folder(share):
    return share(
        [([[[float(n)]], [[1.0]], [[2.0]]], n % 3) for n in sorted(range(2 * FILES), key=lambda n: n % 3)]
    )


@model()
def slow_parquet_source(share):
    from pyarrow.parquet import read_table

    return share(read_table("data/parquet").to_pylist())


@model()
def slow_s3(share):
    return [
        (f"s3://bucket/{Path(path).name}", line.encode())
        for path in share(paths("txt"))
        for line in lines_of(path)
    ]


@model()
def slow_hugging_face(share):
    return share([json_module.loads(line) for path in paths("jsonl")[:3] for line in lines_of(path)])


@model()
def file_source(share):
    return share([Path(paths("txt")[n]).read_bytes() for n in (5, 0, 0, 2, 3, 4)])


@model()
def slow_csv_source(share):
    return share([{"f": number, "r": row} for number in range(FILES) for row in range(2)])


@model()
def slow_mds_source(share):
    return share([{"id": number} for number in range(12)])
