"""Module paths of torchdata 0.9, and what `compat.install()` changes."""

import builtins
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from torch.utils.data import IterDataPipe as TorchPipe
from torch.utils.data.datapipes.iter import IterableWrapper as TorchWrapper

import dataloader2
import datapipes
from dataloader2 import compat
from datapipes._torchdata.old_paths import TABLE

ROOT = Path(datapipes.__file__).parent.parent
PACKAGES = [datapipes.iter, datapipes.map, datapipes.utils, dataloader2]
PACKAGES += [dataloader2.graph, dataloader2.random, dataloader2.utils]
EXPORTED = [getattr(package, name) for package in PACKAGES for name in package.__all__]
NOT_EXPORTED = {"CompressionType", "TFRecordExample", "TFRecordExampleSpec", "validate_pathname_binary_tuple"}


def test_every_old_path_gives_its_names():
    for path, (home, names) in TABLE.items():
        file = ROOT / path.replace(".", "/")
        assert not file.with_suffix(".py").exists() and not (file / "__init__.py").exists(), "it is hidden"
        assert importlib.import_module(home).__file__
        found = {}
        exec(f"from {path} import *", found)
        for name in set(names.split()) - NOT_EXPORTED:
            assert any(found[name] is value for value in EXPORTED), (path, name)


def test_old_imports_give_the_right_objects():
    import datapipes.utils.janitor
    from dataloader2.graph.settings import set_graph_random_seed
    from dataloader2.reading_service import MultiProcessingReadingService
    from datapipes.iter.load.online import HTTPReaderIterDataPipe
    from datapipes.iter.util.cacheholder import InMemoryCacheHolderIterDataPipe
    from datapipes.map.util.cacheholder import InMemoryCacheHolderMapDataPipe
    from datapipes.utils.common import validate_pathname_binary_tuple

    assert set_graph_random_seed is dataloader2.graph.set_graph_random_seed
    assert MultiProcessingReadingService is dataloader2.MultiProcessingReadingService
    assert HTTPReaderIterDataPipe is datapipes.iter.HttpReader
    assert InMemoryCacheHolderIterDataPipe is datapipes.iter.InMemoryCacheHolder
    assert InMemoryCacheHolderMapDataPipe is datapipes.map.InMemoryCacheHolder
    assert callable(datapipes.utils.janitor)
    with open(__file__) as file:
        validate_pathname_binary_tuple(("a", file))
    with pytest.raises(TypeError, match="got 'a'"):
        validate_pathname_binary_tuple("a")
    with pytest.raises(AttributeError, match="'QueueWrapper' has no successor"):
        datapipes.iter.util.header.QueueWrapper  # noqa: B018
    with pytest.raises(ModuleNotFoundError):
        import datapipes.iter.load.absent


def with_the_prefix():
    assert not {"header", "to_device"} & TorchPipe.functions.keys(), "the import has changed torch"
    compat.install()
    compat.install()
    assert list(TorchWrapper("abc").header(2)) == ["a", "b"] and "to_device" not in TorchPipe.functions
    for path in TABLE:
        assert importlib.import_module(f"torchdata.{path}") is sys.modules[path]
    import torchdata.dataloader2.utils.worker
    from torchdata.datapipes.iter.util.distributed import FullSyncIterDataPipe
    from torchdata.datapipes.utils import janitor

    assert torchdata.dataloader2.utils.worker.WorkerInfo is dataloader2.utils.WorkerInfo
    assert callable(janitor) and FullSyncIterDataPipe is datapipes.iter.FullSync
    pipe = datapipes.iter.IterableWrapper([("a.csv", b"a,b\nc\n")])
    rows = pipe.parse_csv()
    compat.install(old_results=False)
    with pytest.raises(ValueError, match="ragged=True"):
        list(pipe.parse_csv())
    return list(rows)


def test_under_the_alias():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        assert child.submit(with_the_prefix).result(60) == [["a", "b"], ["c"]]


@pytest.mark.parametrize("package", ["dataloader2", "datapipes", "datapipes.iter", "reading_service"])
def test_a_star_import_replaces_nothing_of_pythons(package):
    found = {}
    exec(f"from {package} import *", found)
    assert len(found) > 5 and not found.keys() & {*sys.stdlib_module_names, *vars(builtins)}
