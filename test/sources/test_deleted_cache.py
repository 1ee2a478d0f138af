"""The chunk cache's folder may be deleted while a loader uses it."""

import os
import shutil

from datapipes._store.chunk_cache import ChunkCache, entry_name


def test_a_chunk_is_written_again_if_the_folder_goes_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))
    deletions = iter(range(3))

    def pieces():
        if next(deletions, None) is not None:
            shutil.rmtree(tmp_path / "cache")
        yield b"chunk"

    assert ChunkCache().open(entry_name("one"), pieces, os.path.getsize) == len(b"chunk")
