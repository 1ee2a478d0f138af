"""What a request costs with each client: python -m benchmarks.remote.clients

On two cores the processor bounds remote reading, so this counts the client's own processor time, with 32
requests in flight. `Store.read` is ours, with its checks of each answer's version.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec
import requests
import urllib3

from benchmarks.remote.bucket import NAME, serving
from datapipes._store.storage import storage_of

IN_FLIGHT = 32
SIZES = {"20 kB": (20_000, 640), "8 MiB": (8 << 20, 64)}  # and the number of requests

Read = Callable[[int], Any]  # the first so many bytes of a file


def clients(server: str) -> dict[str, Read]:
    url, on_s3, options = f"{server}/{NAME}/file", f"s3://{NAME}/file", {"endpoint_url": server}
    pool, session = urllib3.PoolManager(maxsize=IN_FLIGHT), requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=IN_FLIGHT))
    web, s3 = fsspec.filesystem("http"), fsspec.filesystem("s3", **options)

    def ours(address: str, options: dict[str, Any]) -> Read:
        status = (store := storage_of(address, options)).status(address)
        return lambda size: store.read(address, 0, size, status)

    found = {
        "Store.read, HTTP": ours(url, {}),
        "Store.read, S3": ours(on_s3, options),
        "urllib3": lambda size: pool.request("GET", url, headers={"Range": f"bytes=0-{size - 1}"}).data,
        "requests": lambda size: session.get(url, headers={"Range": f"bytes=0-{size - 1}"}).content,
        "fsspec, HTTP": lambda size: web.cat_file(url, 0, size),
        "s3fs": lambda size: s3.cat_file(on_s3, start=0, end=size),
    }
    try:
        from obstore.store import S3Store
    except ImportError:
        return found
    keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
    bucket = S3Store(NAME, endpoint=server, client_options={"allow_http": True}, **keys)
    return found | {"obstore, S3": lambda size: bucket.get_range("file", start=0, end=size)}


def main() -> None:
    print("| Client |", " | ".join(SIZES), "|\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), 0.005, 1e9) as bucket:
        Path(folder, "file").write_bytes(bytes(16 << 20))
        for name, read in clients(bucket.url).items():
            costs = []
            with ThreadPoolExecutor(IN_FLIGHT) as threads:
                list(threads.map(read, [1] * IN_FLIGHT))
                for size, count in SIZES.values():
                    began = time.process_time()
                    assert set(map(len, threads.map(read, [size] * count))) == {size}
                    costs.append(f"{(time.process_time() - began) / count * 1000:.2f} ms")
            print(f"| {name} |", " | ".join(costs), "|", flush=True)


if __name__ == "__main__":
    main()
