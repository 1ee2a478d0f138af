"""A usual training set-up of each package gives torch's samples, and resumes exactly in its second epoch.

A set-up is a function of `base`, torch's loader or ours. A package's own subclass of torch's loader gets ours
as a second base. `make test-clients` installs the packages.
"""

import importlib.util
import io
import json
import random
import tarfile
import wave

import numpy as np
import pytest
import torch

from dataloader2 import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def no_update_checks(monkeypatch):
    for name in "NO_ALBUMENTATIONS_UPDATE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY":
        monkeypatch.setenv(name, "1")


TorchLoader = torch.utils.data.DataLoader
WORKERS = pytest.mark.parametrize("workers", [0, 2])


def on(base, theirs):
    return theirs if base is TorchLoader else type(theirs.__name__, (theirs, base), {})


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def train(loader, read, start=0, before_epoch=lambda loader, epoch: None):
    for epoch in range(start, 3):
        before_epoch(loader, epoch)
        for batch in loader:
            yield epoch, *read(batch)


def check(make, read, draws=True, **options):
    """`read` gives a batch's samples, and what is drawn for them."""
    seed_everything(0)
    torchs = list(train(make(TorchLoader), read, **options))
    seed_everything(0)
    loader = make(DataLoader)
    ours, states = zip(*((step, loader.state_dict()) for step in train(loader, read, **options)))
    assert [step[:2] for step in ours] == [step[:2] for step in torchs]
    assert len({json.dumps(step[2]) for step in ours}) == (len(ours) if draws else 1)
    second = [number for number, step in enumerate(ours) if step[0] == 1]
    assert len(second) > 3
    for last in (second[1], second[-1]):
        seed_everything(1)
        resumed = make(DataLoader)
        resumed.load_state_dict(json.loads(json.dumps(states[last])))
        assert tuple(train(resumed, read, resumed.epoch, **options)) == ours[last + 1 :]


def shuffled(workers, **more):
    """With a generator, since under torch and without workers a dataset's draws change the next shuffle."""
    return {"shuffle": True, "num_workers": workers, "generator": torch.Generator().manual_seed(0), **more}


def images(count=12):
    return np.random.default_rng(0).integers(0, 255, (count, 24, 24, 3), np.uint8)


@pytest.mark.parametrize(("workers", "more"), [(0, {}), (2, {}), (2, {"persistent_workers": True})])
def test_monai(workers, more):
    monai = pytest.importorskip("monai")

    def make(base):
        steps = monai.transforms
        transform = steps.Compose(
            [
                steps.EnsureTyped("image", dtype=torch.float32),
                steps.RandSpatialCropd("image", (8, 8), random_size=False),
                steps.RandFlipd("image", prob=0.5),
                steps.RandGaussianNoised("image", prob=1),
            ]
        )
        rows = [{"image": image.transpose(2, 0, 1), "id": n} for n, image in enumerate(images())]
        dataset = monai.data.CacheDataset(rows, transform, progress=False)
        return on(base, monai.data.DataLoader)(dataset, batch_size=3, **shuffled(workers, **more))

    check(make, lambda batch: (batch["id"].tolist(), batch["image"].numpy().ravel()[:9].tolist()))


def test_monai_with_thread_workers():
    monai = pytest.importorskip("monai")
    dataset = monai.data.Dataset(list(range(12)))
    loader = on(DataLoader, monai.data.ThreadDataLoader)(dataset, 1, use_thread_workers=True, **shuffled(2))
    plain = TorchLoader(dataset, **shuffled(2))
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in plain]


@WORKERS
def test_albumentations(workers):
    steps = pytest.importorskip("albumentations")

    class Photos(torch.utils.data.Dataset):
        def __init__(self):
            self.images = images()
            self.transform = steps.Compose(
                [steps.RandomCrop(8, 8), steps.HorizontalFlip(), steps.GaussNoise(p=1), steps.Normalize()]
            )

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            return index, self.transform(image=self.images[index])["image"]

    check(
        lambda base: base(Photos(), 3, **shuffled(workers)),
        lambda batch: (batch[0].tolist(), batch[1].flatten()[:9].tolist()),
    )


@WORKERS
@pytest.mark.parametrize("dynamic", [False, True])
def test_pytorch_geometric(workers, dynamic):
    pyg = pytest.importorskip("torch_geometric")

    class Graphs(pyg.data.Dataset):
        def len(self):
            return 16

        def get(self, index):
            ring = torch.arange(3 + index % 4)
            edges = torch.stack([ring, ring.roll(1)])
            return pyg.data.Data(pos=torch.zeros(len(ring), 2), edge_index=edges, y=torch.tensor([index]))

    def make(base):
        graphs, kind = Graphs(transform=pyg.transforms.RandomJitter(0.1)), on(base, pyg.loader.DataLoader)
        if not dynamic:
            return kind(graphs, 3, **shuffled(workers))
        sampler = pyg.loader.DynamicBatchSampler(Graphs(), max_num=14, shuffle=workers > 0)
        return kind(graphs, batch_sampler=sampler, num_workers=workers)

    check(make, lambda batch: ([batch.y.tolist(), batch.edge_index.tolist()], batch.pos.tolist()))


@WORKERS
@pytest.mark.parametrize("name", ["SimpleCutSampler", "DynamicCutSampler", "DynamicBucketingSampler"])
def test_lhotse(name, workers, tmp_path):
    lhotse = pytest.importorskip("lhotse")
    importlib.import_module("lhotse.dataset")
    for number in range(24):
        with wave.open(str(tmp_path / f"clip{number:02}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(np.full(800 + 100 * (number % 7), number, "<i2").tobytes())
    recordings = map(lhotse.Recording.from_file, sorted(tmp_path.glob("*.wav")))
    lhotse.CutSet.from_cuts(each.to_cut() for each in recordings).to_file(tmp_path / "cuts.jsonl")

    def make(base):
        cuts = lhotse.CutSet.from_file(tmp_path / "cuts.jsonl")
        options = {"num_buckets": 2} if "Bucketing" in name else {}
        sampler = getattr(lhotse.dataset, name)(
            cuts.to_eager() if "Simple" in name else cuts, max_duration=0.5, shuffle=True, **options
        )
        return base(lhotse.dataset.UnsupervisedWaveformDataset(), None, sampler=sampler, num_workers=workers)

    check(
        make,
        lambda batch: ([[cut.id for cut in batch["cuts"]], batch["audio"][:, 0].tolist()], None),
        draws=False,
        before_epoch=lambda loader, epoch: loader.sampler.set_epoch(epoch),
    )


@pytest.fixture
def timm_loaders(tmp_path, monkeypatch):
    """A function of the base and of `create_loader`'s arguments."""
    if not importlib.util.find_spec("timm"):
        pytest.skip("make test-clients runs it")
    # torchvision's compiled operators may not fit this build of torch. It only needs their names to import.
    monkeypatch.setattr(torch.library, "register_fake", lambda *args, **kwargs: lambda function: function)
    import timm.data
    from PIL import Image

    for number, image in enumerate(images()):
        (tmp_path / f"{number:02}").mkdir()
        Image.fromarray(image).save(tmp_path / f"{number:02}" / "photo.png")
    repeating = timm.data.loader.MultiEpochsDataLoader

    def make(base, **options):
        with monkeypatch.context() as patch:  # it names the classes itself
            patch.setattr(torch.utils.data, "DataLoader", base)
            patch.setattr(timm.data.loader, "MultiEpochsDataLoader", on(base, repeating))
            return timm.data.create_loader(
                timm.data.create_dataset("", str(tmp_path), is_training=True),
                (3, 16, 16),
                3,
                is_training=True,
                auto_augment="rand-m9-n2",
                num_workers=2,
                device=torch.device("cpu"),
                **{"use_prefetcher": False, **options},
            )

    return make


def timm_batch(batch):
    return batch[1].tolist(), batch[0].flatten(1).sum(1).tolist()


def test_timm(timm_loaders):
    check(timm_loaders, timm_batch)


def test_timm_with_its_prefetcher(timm_loaders):
    seed_everything(0)
    wrapper = timm_loaders(DataLoader, use_prefetcher=True)
    wrapper.loader.keep_states(1)
    list(wrapper)
    steps = [(timm_batch(batch), wrapper.loader.state_dict(step=n)) for n, batch in enumerate(wrapper, 1)]
    for done in (1, 3):
        resumed = timm_loaders(DataLoader, use_prefetcher=True)
        resumed.loader.load_state_dict(steps[done - 1][1])
        assert list(map(timm_batch, resumed)) == [batch for batch, _ in steps[done:]]


def test_timm_with_one_iterator_for_all_epochs(timm_loaders):
    def run(base, state=None):
        seed_everything(0 if state is None else 1)
        loader = timm_loaders(base, use_multi_epochs_loader=True)
        if state is not None:
            loader.load_state_dict(state)
        return [(timm_batch(b), base is DataLoader and loader.state_dict()) for _ in range(3) for b in loader]

    ours = run(DataLoader)
    assert [batch[0] for batch, _ in ours] == [batch[0] for batch, _ in run(TorchLoader)]
    assert [batch for batch, _ in run(DataLoader, ours[5][1])][:6] == [batch for batch, _ in ours[6:]]


@pytest.mark.parametrize("more", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_webdataset(more, tmp_path):
    wds = pytest.importorskip("webdataset")
    for shard in range(4):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(4 * shard, 4 * shard + 4):
                member, content = tarfile.TarInfo(f"{number}.cls"), str(number).encode()
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    def make(base):
        pipeline = wds.DataPipeline(
            wds.SimpleShardList(str(tmp_path / "{0..3}.tar")),
            wds.detshuffle(4, 4, seed=1),
            wds.split_by_worker,
            wds.tarfile_to_samples(),
            wds.detshuffle(6, 3, seed=2),
            wds.decode(),
            wds.map(lambda sample: (sample["cls"], random.random())),
        )
        return base(pipeline, 3, **more)

    check(make, lambda batch: (batch[0].tolist(), batch[1].tolist()))


@WORKERS
def test_opacus(workers):
    opacus = pytest.importorskip("opacus")
    dataset = torch.utils.data.TensorDataset(torch.arange(900.0)[:, None])

    def run(base, checkpoint=None):
        """Its noise and its sampler draw from one generator, so the checkpoint has that too."""
        seed_everything(0)
        model = opacus.GradSampleModule(torch.nn.Linear(1, 1))
        optimizer = opacus.optimizers.DPOptimizer(
            torch.optim.SGD(model.parameters(), 0.1),
            noise_multiplier=1,
            max_grad_norm=1,
            expected_batch_size=9,
        )
        kind = on(base, opacus.data_loader.DPDataLoader)
        loader, seen, saved = kind(dataset, sample_rate=0.01, num_workers=workers), [], None
        if checkpoint is not None:
            loader.load_state_dict(checkpoint[0])
            torch.set_rng_state(checkpoint[1])
        for _ in range(loader.epoch if checkpoint else 0, 3):
            for (batch,) in loader:
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
                seen.append(batch.flatten().tolist())
                if len(seen) == 190 and base is DataLoader:
                    saved = loader.state_dict(), torch.get_rng_state()
        return seen, saved

    seen, saved = run(DataLoader)
    assert seen == run(TorchLoader)[0]
    assert run(DataLoader, saved)[0] == seen[190:] != []
