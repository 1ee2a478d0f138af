"""`dataloader2.transformers.Trainer` with a tiny model, against the stock one and undisturbed runs."""

import importlib.util

import pytest
import torch
from rank_helpers import error_of, load
from ranks import run_ranks
from torch.utils.data import DistributedSampler
from trainer_data import Counting, join_as_under_torchrun, shuffled_pipe

from dataloader2 import DataLoader
from dataloader2.training import ShardedOptimizer
from datapipes.iter import IterableWrapper

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="make test-transformers runs it"),
]


def example(number):
    return {"input_ids": [number, 1, 2], "labels": number % 2, "unused": "text"}


def tensors(number):
    return {"input_ids": torch.tensor([number, 1, 2]), "labels": number % 2}


def examples(count):
    return [example(number) for number in range(count)]


def trainer_for(folder, data=None, stock=False, sharded=False, own_loader=False, **options):
    import transformers

    from dataloader2.transformers import Trainer

    class Recording(transformers.Trainer if stock else Trainer):
        def training_step(self, model, inputs, *args):
            self.seen.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

        def get_train_dataloader(self):
            return data if own_loader else super().get_train_dataloader()

    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=100, initializer_range=1.0, **sizes)
    model = transformers.BertForSequenceClassification(config)
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 7}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, **quiet, **{"save_steps": 1, **defaults, **options})
    optimizer = ShardedOptimizer(model.parameters(), torch.optim.Adam) if sharded else None
    trainer = Recording(
        model, arguments, train_dataset=data, eval_dataset=examples(3), optimizers=(optimizer, None)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.seen = []
    return trainer


def train(folder, data, resume=None, **options):
    trainer = trainer_for(folder, data, **{"save_strategy": "no"} if resume else {}, **options)
    trainer.train(resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return trainer.seen, trainer.model.classifier.weight.tolist()


def check_resumes(ranks, folder):
    from datasets import Dataset

    count = 9 * ranks  # five batches for each rank, which are three steps

    def batches(sized):
        return shuffled_pipe(count, sized, tensors).batch(2).collate()

    cases = {
        "dataset": (lambda: Dataset.from_list(examples(count)), {}),
        "stream": (
            lambda: Dataset.from_list(examples(count)).to_iterable_dataset(3).shuffle(0, buffer_size=4),
            {},
        ),
        "pipe": (lambda: shuffled_pipe(count, True, example), {"eval_strategy": "steps", "eval_steps": 2}),
        "unsized pipe": (lambda: shuffled_pipe(count, False, example), {"dataloader_num_workers": 1}),
        "loader": (lambda: DataLoader(list(map(tensors, range(count))), 2, True), {"sharded": True}),
        "subclass's loader": (lambda: load(batches(False), seed=1), {"own_loader": True}),
    }
    runs = {}
    for name, (make, options) in cases.items():
        whole, weights = runs[name] = train(folder / name, make(), **options)
        assert len(whole) == 12 and whole[:5] != whole[5:10], name
        for step, done in [(1, 2), (3, 5), (4, 7)]:
            resumed = train(folder / "unused", make(), folder / name / f"checkpoint-{step}", **options)
            assert resumed == (whole[done:], weights), (name, step)
    assert train(folder / "stock", examples(count), stock=True) == runs["dataset"]

    looked_at = load(batches(False), seed=1)
    next(iter(looked_at))
    assert train(folder / "looked", looked_at, save_strategy="no") == runs["subclass's loader"]

    by_epochs = {"max_steps": -1, "num_train_epochs": 2}
    whole, weights = train(folder / "epochs", batches(True), save_strategy="epoch", **by_epochs)
    resumed = train(folder / "unused", batches(True), folder / "epochs/checkpoint-3", **by_epochs)
    assert len(whole) == 10 and resumed == (whole[5:], weights)

    assert "ignore_data_skip" in error_of(
        train, folder / "unused", examples(count), folder / "stock/checkpoint-1"
    )
    assert "length" in error_of(
        train, folder / "unused", examples(count + 9), folder / "dataset/checkpoint-1"
    )
    trainer = trainer_for(folder / "unused", cases["pipe"][0](), per_device_train_batch_size=1)
    assert "Keep the batch size" in error_of(trainer.train, str(folder / "pipe/checkpoint-1"))
    return {name: whole for name, (whole, _) in runs.items()}


def check_evaluation(folder):
    trainer = trainer_for(folder, per_device_eval_batch_size=4, include_for_metrics=["inputs"])
    trainer.compute_metrics = lambda result: {"order": str(result.inputs[:, 0].tolist())}
    for count in (1, 17, 22):
        with torch.no_grad():
            inputs = torch.utils.data.default_collate(list(map(tensors, range(count))))
            reference = trainer.model.eval()(**inputs)
        plain = IterableWrapper(range(count)).map(example)
        data = [examples(count), Counting(count, example), plain, plain.batch(3)]
        data.append(IterableWrapper(range(count)).sharding_filter().filter(lambda _: True).map(example))
        for number, each in enumerate(data):
            metrics = trainer.evaluate(each)
            assert metrics["eval_order"] == str(list(range(count))), (count, number, metrics)
            assert metrics["eval_loss"] == pytest.approx(reference.loss.item(), rel=1e-4), (count, number)
        assert trainer.predict(plain).predictions == pytest.approx(reference.logits.numpy(), abs=1e-4)
        assert trainer.evaluation_loop(trainer.get_eval_dataloader(data[-1]), "").num_samples == count


def check_several_outputs_that_are_gathered_as_objects(folder):
    trainer = trainer_for(
        folder, per_device_eval_batch_size=2, eval_use_gather_object=True, eval_do_concat_batches=False
    )
    trainer.prediction_step = lambda model, inputs, *_, **__: (
        None,
        (inputs["input_ids"][:, 0], -inputs["input_ids"][:, 0]),
        inputs["input_ids"][:, 0],
    )
    rows = list(map(tensors, range(1, 8)))
    for data in (IterableWrapper(rows), DataLoader(rows, 2, sampler=DistributedSampler(rows))):
        found = trainer.predict(data)
        predicted = [int(n) for batch in found.predictions for output in batch for n in output if n > 0]
        labels = [int(n) for batch in found.label_ids for n in batch]
        assert predicted == labels and sorted(labels) == list(range(1, 8))


def job(rank, ranks, folder):
    join_as_under_torchrun()
    check_evaluation(folder)
    if ranks > 1:
        check_several_outputs_that_are_gathered_as_objects(folder)
    return check_resumes(ranks, folder)


def test_two_ranks_and_then_one(tmp_path):
    first, second = run_ranks(job, 2, 2, tmp_path / "two", timeout=110)
    for name in first:
        epoch = [number for run in (first, second) for batch in run[name][:5] for number in batch]
        assert set(epoch) == set(range(18)) and (len(epoch) == 18 or name in ("dataset", "stream", "loader"))

    def alone(rank):
        job(rank, 1, tmp_path / "one")
        pipe = shuffled_pipe(18, True, example)
        return train(tmp_path, pipe, tmp_path / "two/pipe/checkpoint-1", per_device_train_batch_size=4)[0]

    [rest] = run_ranks(alone, 1, timeout=110)
    together = [sorted(mine + yours) for mine, yours in zip(first["pipe"], second["pipe"])]
    assert list(map(sorted, rest)) == together[2:]
