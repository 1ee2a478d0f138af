import re
import runpy
from pathlib import Path

import pandas as pd


def test_the_example_learns_from_the_rows_that_pass_and_keeps_speakers_apart(data, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "speakers.py"))
    example["write_repository"](data)
    example["main"](data, epochs=2)
    printed = capsys.readouterr().out
    (train, train_speakers), (valid, valid_speakers), _ = (
        map(int, found) for found in re.findall(r"(\d+) rows of (\d+) speakers", printed)
    )
    good = pd.concat(map(pd.read_parquet, data.glob("data/train-*"))).query("lang == 'en' and score > 3")
    assert (train + valid, train_speakers + valid_speakers) == (len(good), good["speaker"].nunique())
    assert float(printed.split()[-1]) > 0.8
