"""The places in the data that the first release saved under each trainer still continue.

A test trains afresh, puts the stored place into the trainer's own checkpoint, and resumes from that.
Running this file with a trainer's name records its fixture, if there is none.
"""

import importlib.util
import json
import lzma
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[2]))

import pytest
import test_ranks_accelerate
import test_ranks_lightning_resume
import test_ranks_transformers
import torch
from rank_helpers import load
from ranks import run_ranks
from trainer_data import Counting, Remembering, join_as_under_torchrun, shuffled_pipe

from dataloader2 import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")
FIXTURES = Path(__file__).parent / "fixtures"


class Files:
    """A checkpoint that is a folder, with a file of ours for each rank."""

    def take(self, path):
        return {file.name: file.read_text() for file in path.glob("dataloader2*.json")}

    def put(self, path, place):
        assert set(place) == set(self.take(path))
        for name, text in place.items():
            (path / name).write_text(text)


class Accelerate(Files):
    saves = (("step-5", 5), ("step-7", 7))

    def cases(self, ranks):
        return {
            "pipe": lambda: load(shuffled_pipe(9 * ranks, False).batch(2).collate()),
            "dataset": lambda: DataLoader(range(9 * ranks), 2, shuffle=True),
            "stream": lambda: DataLoader(Counting(9 * ranks), 2),
            "stateful stream": lambda: DataLoader(Remembering(9 * ranks), 2),
        }

    def train(self, make, ranks, folder, resume=None):
        return test_ranks_accelerate.train(make, None if resume else folder, resume)[0]


class Transformers(Files):
    saves = (("checkpoint-3", 5), ("checkpoint-4", 7))

    def cases(self, ranks):
        return {
            "pipe": lambda: shuffled_pipe(9 * ranks, True, test_ranks_transformers.example),
            "dataset": lambda: test_ranks_transformers.examples(9 * ranks),
        }

    def train(self, make, ranks, folder, resume=None):
        return test_ranks_transformers.train(folder, make(), resume)[0]


class Lightning:
    saves = (("epoch-4", 4), ("batch-6", 6))

    def cases(self, ranks):
        cases = test_ranks_lightning_resume.cases_for(ranks)
        # The stream draws in turn with dropout, which takes other numbers in a torch that is built with MKL.
        torch.manual_seed(0)
        torch.nn.functional.dropout(torch.ones(3))
        as_recorded = int(torch.randint(1000, ())) == 427
        return {name: cases[name][0] for name in ["unknown", "dataset"] + ["stream"] * as_recorded}

    def train(self, make, ranks, folder, resume=None):
        return test_ranks_lightning_resume.fit(make, ranks, None if resume else folder, resume)[0]

    def take(self, path):
        return torch.load(path, weights_only=True)["dataloader2"]

    def put(self, path, place):
        checkpoint = torch.load(path, weights_only=True) | {"dataloader2": place}
        checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = place["ranks"][0]["states"]
        torch.save(checkpoint, path)


TRAINERS = {"accelerate": Accelerate(), "lightning": Lightning(), "transformers": Transformers()}


def job(rank, name, ranks, folder, stored):
    """Records if there is nothing `stored`."""
    trainer, found = TRAINERS[name], {}
    if ranks > 1 or name != "lightning":
        join_as_under_torchrun()
    for case, make in trainer.cases(ranks).items():
        whole = json.loads(json.dumps(trainer.train(make, ranks, folder / case)))
        torch.distributed.barrier()
        if stored is None:
            places = {save: trainer.take(folder / case / save) for save, _ in trainer.saves if rank == 0}
            found[case] = {"seen": whole, "places": places}
            continue
        assert whole == stored[rank][case]["seen"], case
        for save, done in trainer.saves:
            if rank == 0:
                trainer.put(folder / case / save, stored[0][case]["places"][save])
            torch.distributed.barrier()
            rest = trainer.train(make, ranks, folder / "unused", folder / case / save)
            assert json.loads(json.dumps(rest)) == whole[done:], (case, save)
    return found


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.full), 2])
@pytest.mark.parametrize("name", TRAINERS)
def test_a_stored_place_continues(name, ranks, tmp_path):
    if not importlib.util.find_spec(name):
        pytest.skip("make test-transformers runs it")
    stored = json.loads(lzma.decompress((FIXTURES / f"{name}_place_1.json.xz").read_bytes()))[str(ranks)]
    run_ranks(job, ranks, name, ranks, tmp_path, stored, timeout=110)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for name in sys.argv[1:]:
            runs = {
                n: run_ranks(job, n, name, n, Path(temporary, name, str(n)), None, timeout=300)
                for n in (1, 2)
            }
            with lzma.open(FIXTURES / f"{name}_place_1.json.xz", "xt") as file:
                json.dump(runs, file)
