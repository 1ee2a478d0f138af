"""The manual's recipe for a streamed Hugging Face dataset."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper


@pytest.mark.slow
def test_the_recipe_gives_the_same_batches_on_any_workers(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    texts = [[f"{shard} {row}" for row in range(5 + shard)] for shard in range(6)]
    for shard, own in enumerate(texts):
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in own))
    files = str(tmp_path / "*.jsonl")
    dataset = datasets.load_dataset(
        "json", data_files=files, split="train", streaming=True, cache_dir=tmp_path
    )
    page = (Path(__file__).parents[2] / "docs/language_models.md").read_text()
    hub = SimpleNamespace(load_dataset=lambda *_, **__: dataset)
    exec(
        re.search(r"```py\n(.*?)```", page, re.DOTALL)[1],
        names := {"datasets": hub, "name": "", "IterableWrapper": IterableWrapper},
    )
    runs = []
    for workers in (0, 1, 2):
        service = MultiProcessingReadingService(workers, "fork")
        with DataLoader2(names["texts"].batch(4), reading_service=service, seed=0) as loader:
            runs.append(list(loader))
    assert runs[0] == runs[1] == runs[2]
    assert sorted(text for batch in runs[0] for text in batch) == sorted(
        text for own in texts for text in own
    )
