"""The benchmark command runs, and its check of delivery can fail."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks import delivery, report
from benchmarks.rows import ROWS


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_ours_beside_dataloader(tmp_path, capsys):
    saved = tmp_path / "results.json"
    options = ["--quick", "--only", "rows", "stats", "--loaders", "ours-processes", "torch", "legacy"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options, "--json", saved],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    cells = {(cell["row"], cell["loader"]): cell for cell in json.loads(saved.read_text())["cells"]}
    assert {key: cell["status"] for key, cell in cells.items()} == {
        ("rows", "torch"): "ok",
        ("rows", "legacy"): "missing",
        ("rows", "ours-processes"): "ok",
        ("rows-uncopied", "torch"): "ok",
        ("rows-uncopied", "ours-processes"): "ok",
        ("stats-on", "ours-processes"): "ok",
        ("stats-off", "ours-processes"): "ok",
    }
    ours, torch = (cells["rows", name]["rounds"][0]["rate"] for name in ("ours-processes", "torch"))
    assert "| Workload | DataLoader | torchdata 0.9 | Ours, processes | Ours ÷ best peer |" in done.stdout
    assert f"| rows | 1.00 | missing | {report.number(ours / torch)} |" in done.stdout
    assert "- torchdata 0.9 on rows: missing: pass --legacy-python" in done.stdout

    report.main([str(saved)])
    assert capsys.readouterr().out == done.stdout


@pytest.mark.parametrize(
    ("second", "fault"),
    [
        ([3, 0, 2, 1], None),
        ([3, 0, 2], "epoch 1 gave 3 samples for 4, with 1 absent"),
        ([3, 0, 2, 2], "epoch 1 gave 4 samples for 4, with 1 absent"),
        ([0, 1, 2, 3], "epoch 1 was not shuffled"),
        ([1, 3, 0, 2], "epoch 1 has the order of the one before"),
    ],
)
def test_delivery_is_checked(second, fault):
    row = dataclasses.replace(ROWS["rows"], samples=4)
    assert delivery.fault(row, np.array([1, 3, 0, 2, *second]), [4, len(second)]) == fault


@pytest.mark.slow
def test_the_rows_of_sources_run_and_deliver(capsys, monkeypatch):
    from benchmarks import sources

    monkeypatch.setattr(sources, "find_spec", lambda name: None)  # no peers
    monkeypatch.setattr(sources.torch, "set_num_threads", lambda count: None)
    with mock.patch.dict(os.environ):
        sources.main(["--rounds", "1", "--scale", "0.01"])
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines() if " | ours | " in line]
    assert rows == ["| tokens", "| parquet", "| jsonl", "| tar"]


def test_the_language_model_rows_compare_like_with_like(tmp_path):
    from benchmarks.tokens import ahead, corpora
    from datapipes.iter import IterableWrapper, TokenSource

    for name in corpora.WEIGHTS:
        corpora.write_megatron(tmp_path / f"{name}.bin", 40, 400)
    documents, theirs = list(TokenSource(tmp_path / "web.bin")), ahead._Packed(tmp_path / "web.bin")
    shuffled = IterableWrapper([documents[place] for place in np.random.default_rng(0).permutation(40)])
    rows = list(shuffled.pack(ahead.LENGTH, eos_id=corpora.EOS))[:-1]  # theirs has no short last row
    assert len(rows) == theirs.rows > 5
    for number, row in enumerate(rows):
        assert all(row[name].equal(field) for name, field in theirs.row(number).items())
    assert next(ahead.ours(tmp_path, 0)) == next(ahead.torch_loader(tmp_path, 0))
