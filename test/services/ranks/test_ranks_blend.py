"""A blended, packed run on real ranks whose number changes, with a new phase and a step looked up."""

from collections import Counter
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from token_helpers import EOS, corpus, documents, rows_of

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from datapipes.iter import TokenSource, blend

GLOBAL_BATCH = 6
CORPORA = {"web": (1, 60), "code": (100, 15), "math": (200, 30)}
START = {0: {"web": 0.7, "code": 0.3}}
ANNEALED = START | {7 * GLOBAL_BATCH: {"web": 0.3, "code": 0.4, "math": 0.3}}


def loader_of(folder, weights, workers=0):
    names = {name for phase in weights.values() for name in phase}
    rows = blend({name: rows_of(folder, name) for name in names}, weights)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    services = [DistributedReadingService()] * dist.is_initialized()
    service = SequentialReadingService(*services, MultiProcessingReadingService(workers, "fork"))
    pipe = rows.sharding_filter().batch(GLOBAL_BATCH // ranks).collate()
    return DataLoader2(pipe, reading_service=service, seed=1)


def train(rank, folder, weights, steps, saved=None, workers=0):
    """Each step's rows and loss, and a checkpoint. Rank 0's first step is looked up at the end."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(230, 8), torch.nn.Linear(8, 230)).double()
    ranks, rows, losses = dist.get_world_size() if dist.is_initialized() else 1, [], []
    with loader_of(folder, weights, workers) as loader:
        if saved:
            model.load_state_dict(saved["model"])
            loader.load_state_dict(saved["loader"])
        for batch in islice(loader, steps):
            tokens = batch["input_ids"]
            loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            values = [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]
            for value in values if ranks > 1 else ():
                dist.all_reduce(value)
            for parameter, gradient in zip(model.parameters(), values[1:]):
                parameter.data -= gradient / ranks
            rows.append(tokens.tolist())
            losses.append(values[0].item() / ranks)
        return rows, losses, {"model": model.state_dict(), "loader": loader.state_dict()}


def global_batches(results):
    return [sorted(row for rows in step for row in rows) for step in zip(*(result[0] for result in results))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    for name, (first, count) in CORPORA.items():
        corpus(folder, name, first, count)
    return folder


def test_a_run_goes_from_two_ranks_to_three_to_one_and_gains_a_source(folder):
    on_two = run_ranks(train, 2, folder, START, 7, None, 1)
    on_three = run_ranks(train, 3, folder, ANNEALED, 9, on_two[1][2])
    on_one = train(0, folder, ANNEALED, 40, on_three[2][2], 2)
    undisturbed = train(0, folder, ANNEALED, 56)
    assert global_batches(on_two) + global_batches(on_three) + global_batches([on_one]) == global_batches(
        [undisturbed]
    )
    assert on_two[0][1] + on_three[0][1] + on_one[1] == pytest.approx(undisturbed[1], rel=1e-9)
    assert undisturbed[1][-1] < undisturbed[1][0]

    # No document starts another lap before all of its source have had this one.
    seen = Counter()
    for batch in undisturbed[0]:
        seen.update(token for row in batch for token in row if token != EOS)
        for first, count in CORPORA.values():
            laps = [seen[each[0]] / len(each) for each in documents(first, count)]
            assert max(laps) - min(laps) <= 1
    assert all(seen[each[0]] >= len(each) for spec in CORPORA.values() for each in documents(*spec))


def look_and_step_over(rank, folder, state):
    with loader_of(folder, ANNEALED) as loader:
        loader.load_state_dict(state)
        located, rows = [loader.locate(step) for step in (2, 20)], []
        for batch in islice(loader, 4):
            rows.append(batch["input_ids"].tolist())
            if len(rows) in (1, 3):
                loader.seek({1: 21, 3: 2}[len(rows)])
        return rows, located


def test_ranks_name_a_steps_documents_and_step_over_them(folder):
    undisturbed = global_batches([train(0, folder, ANNEALED, 23)])
    results = run_ranks(look_and_step_over, 3, folder, train(0, folder, START, 5)[2]["loader"])
    assert global_batches(results) == [undisturbed[step] for step in (5, 21, 22, 2)]
    for turn, step in enumerate((2, 20)):
        places = [place for _, located in results for row in located[turn] for place in row]
        named = {int(next(islice(TokenSource(place.file), place.index, None))[0]) for place in places}
        found = {token for row in undisturbed[step] for token in row} - {EOS}
        assert found <= named and len(named - found) <= GLOBAL_BATCH  # a row may hold only an end token


def with_own_weights(rank, folder):
    with pytest.raises(RuntimeError, match="disagree about the pipeline"):
        next(iter(loader_of(folder, {0: {"web": 1, "code": 1 + rank}})))


def test_ranks_with_other_weights_are_refused(folder):
    run_ranks(with_own_weights, 2, folder)
