"""`check` finds the faults that were planted in users' programs and no others, and `bench` the slow stage."""

import json
import subprocess
import sys

import pytest

from dataloader2._cli.main import main

PROGRAMS = """
import itertools, random, time
import numpy as np, torch
from dataloader2 import DataLoader, DataLoader2
from datapipes.iter import IterableWrapper

print("a program may print")
counter = itertools.count()

def square(n): return {"x": torch.tensor([n * n]), "name": str(n)}
def noisy(n): return n + random.random()
def numbered(row): return {**row, "number": next(counter)}
def unseeded(row): return {**row, "noise": np.random.default_rng().random()}
def slow(n): return time.sleep(0.002) or n
def numbers(): return IterableWrapper(range(24)).shuffle().sharding_filter()

class Counts(torch.utils.data.Dataset):
    def __len__(self): return 24
    def __getitem__(self, index): return index, next(counter)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(range(info.id, 24, info.num_workers) if info else range(24))

tidy = numbers().map(square).batch(4).collate()
draws = numbers().map(noisy).batch(4)
lanes = numbers().flatmap(lambda n: [n, -n]).batch(4)
loader = DataLoader2(tidy)
dataset = torch.utils.data.TensorDataset(torch.arange(12))
drop_in = DataLoader(dataset, batch_size=4, shuffle=True)
stream = torch.utils.data.DataLoader(Stream(), batch_size=4)
remembers = numbers().map(square).map(numbered).batch(4).collate()
clock = numbers().map(square).map(unseeded).batch(4).collate()
counting_dataset = DataLoader(Counts(), batch_size=4, shuffle=True)
raises = numbers().map(lambda n: 1 // (n - 7))
timed = numbers().map(slow).map(square).batch(4).collate()
number = 5
"""


@pytest.fixture
def call(tmp_path, capsys, monkeypatch):
    (tmp_path / "programs.py").write_text(PROGRAMS)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def call(command, name, *options):
        status = main([command, f"{tmp_path}/programs.py:{name}", *options])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in options else out + err

    return call


@pytest.mark.parametrize(
    "name", ["tidy", "numbers", "draws", "lanes", "loader", "dataset", "drop_in", "stream"]
)
def test_a_right_program_passes(name, call):
    status, facts = call("check", name, "--json")
    assert (status, facts["faults"]) == (0, 0), facts
    compared = [trial["trial"] for trial in facts["trials"] if trial["result"] == "same"]
    assert "Resumed on 2 processes" in compared and ("Beside a plain loop" in compared) == (name != "draws")


@pytest.mark.parametrize(
    ("name", "trial", "stage", "place", "words"),
    [
        ("remembers", "Resumed in process", "map(numbered)", [1, 3], "batch['number'] is [0, 1, 2, 3]"),
        ("clock", "Two runs with one seed", "map(unseeded)", [0, 0], "batch['noise'] is"),
        ("counting_dataset", "Resumed in process", "the dataset", [1, 3], "batch[1] is [0, 1, 2, 3]"),
    ],
)
def test_a_fault_is_named_with_its_stage_and_batch(name, trial, stage, place, words, call):
    status, facts = call("check", name, "--json")
    (found,) = [each for each in facts["trials"] if each["trial"] == trial]
    assert (status, found["stage"], [found["epoch"], found["batch"]]) == (1, stage, place)
    assert words in found["detail"] and found["fix"]


def test_an_error_of_the_program_is_a_fault(call):
    status, text = call("check", "raises")
    assert status == 1 and "ZeroDivisionError" in text and "index 7" in text


@pytest.mark.parametrize("name", ["number", "absent"])
def test_a_wrong_name_lists_those_that_exist(name, call):
    status, text = call("check", name)
    assert status == 2 and "tidy, draws" in text


def test_bench_names_the_slow_stage_and_a_line_that_runs(call):
    import dataloader2

    status, facts = call("bench", "timed", "--seconds", "0.05", "--json")
    assert (status, facts["slowest_stage"]) == (0, "map(slow)")
    assert {"in process", "1 process"} <= {trial["where"] for trial in facts["trials"]}
    names = {name: getattr(dataloader2, name) for name in dataloader2.__all__}
    with eval(facts["line"], {**names, "pipe": range(3)}) as loader:
        assert list(loader) == [0, 1, 2]


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "dataloader2", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert "verify" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr
