"""Every example runs as a program, and gives the result that it claims."""

import io
import json
import os
import random
import re
import runpy
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import pytest
import torch.distributed as dist
from PIL import Image
from ranks import run_ranks

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
    "RAY_ADDRESS": "local",
}

needs_fashion = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir() and os.environ.get("CI") != "true",
    reason="needs Debian's dataset-fashion-mnist",
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(name, *arguments, ranks=None, **variables):
    """The example in a new interpreter, or under torchrun. All that it has started ends with the block."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address] if ranks else []
    command = [sys.executable, *launcher, EXAMPLES / f"{name}.py", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | VARIABLES | variables, **options) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes it on to the ranks
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def launch(name, *arguments, **options):
    with started(name, *arguments, **options) as process:
        output, errors = process.communicate(timeout=110)
    assert process.returncode == 0, errors
    return output


def run(name, *arguments, ranks=None, **variables):
    """Like `launch`, in processes that have torch imported already, which saves seconds for each."""
    if ranks:
        variables |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "TORCHELASTIC_RUN_ID": name,
        }

    def main(rank):
        dist.barrier()
        dist.destroy_process_group()  # the example makes its own
        os.environ.update(VARIABLES | variables)
        if not ranks:
            for variable in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
                del os.environ[variable]
        sys.path.insert(0, str(EXAMPLES))
        sys.argv[1:] = map(str, arguments)
        with redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return output.getvalue()

    return "".join(run_ranks(main, ranks or 1, timeout=110))


@pytest.fixture
def meanwhile():
    """Like `run`, but gives a future, so that a test uses two cores."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *arguments, **options: pool.submit(run, *arguments, **options)


def figures(label, output):
    found = [float(number) for number in re.findall(rf"{label} ([\d.]+)", output)]
    assert found, output
    return found


def test_every_example_is_listed_and_tested():
    names = {path.stem for path in EXAMPLES.glob("*.py")} - {"fashion_data"}
    listed = re.findall(r"^\| \[(\w+)\.py\]\(\1\.py\)", (EXAMPLES / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(names)
    tests = "".join(path.read_text() for path in ROOT.glob("test/**/test_*example*.py"))
    assert {name for name in names if not re.search(rf'"{name}"|\b{name}\.py', tests)} == set()


def test_train_loop(meanwhile):
    alone, with_workers = meanwhile("train_loop"), meanwhile("train_loop", "--workers", 2)
    for output in launch("train_loop", "--workers", 1, ranks=2), alone.result():
        losses = figures("loss", output)
        assert len(losses) == 5 and losses[-1] < losses[0] / 2
    assert with_workers.result() == alone.result()


@pytest.mark.parametrize("ray", [False, pytest.param(True, marks=pytest.mark.full)])
def test_services(meanwhile, ray):
    other_seed = meanwhile("services", "--seed", 1)
    output = launch("services", "--ray", RAY_AUTH_TOKEN=os.urandom(32).hex()) if ray else run("services")
    rows = dict(re.findall(r"^(.+?) +64 batches, checksum (\w+)$", output, re.MULTILINE))
    assert list(rows) == ["in process", "threads", "processes", "ranks", "ranks, processes"] + ["ray"] * ray
    assert len(set(rows.values())) == 1
    assert rows["threads"] not in other_seed.result() and "ray" not in other_seed.result()


def test_drop_in_ends_with_the_same_weights_after_a_killed_worker_and_a_restart(tmp_path):
    options = ["--checkpoint", tmp_path / "run.pt"]
    run("drop_in", *options, "--kill-worker-at", 5, "--stop-at", 80)
    resumed = run("drop_in", *options, "--workers", 1, "--kill-worker-at", 101)
    assert "resumed in epoch 1 at step 25\nworkers replaced 1" in resumed
    assert figures("weights", resumed) == figures("weights", run("drop_in", "--workers", 0))


@needs_fashion
def test_fashion_mnist_ends_with_the_same_weights_after_a_kill(meanwhile, tmp_path):
    whole = meanwhile("fashion_mnist", "--epochs", 2, "--workers", 0)
    checkpoint = tmp_path / "checkpoint.pt"
    options = ["--epochs", 2, "--checkpoint", checkpoint]
    with started("fashion_mnist", *options, "--workers", 2) as process:
        while not checkpoint.exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    resumed, result = run("fashion_mnist", *options, "--workers", 1).splitlines()
    assert figures("resumed at step", resumed)[0] % 469  # inside an epoch
    assert result == whole.result().strip()
    assert figures("accuracy", result)[0] >= 85


@needs_fashion
def test_image_shards_stop_on_two_ranks_and_finish_on_one(tmp_path):
    stopped = run("image_shards", tmp_path, "--limit", 4000, "--steps", 13, ranks=2)
    assert "times seen: {0: 2700, 1: 1300}" in stopped
    finished = run("image_shards", tmp_path, "--limit", 4000, "--workers", 3)
    assert "times seen: {1: 4000}" in finished
    assert figures("accuracy", finished)[0] > max(70, *figures("accuracy", stopped))


def test_language_model_resumes_on_other_ranks_and_anneals(meanwhile, tmp_path):
    rng = random.Random(0)

    def document(prefix):  # counts upwards, so a token tells the next
        start = rng.randrange(20)
        return " ".join(f"{prefix}{number % 20}" for number in range(start, start + rng.randrange(5, 40)))

    for name, prefix in (("web", "a"), ("books", "b")):
        (tmp_path / name).mkdir()
        rows = [json.dumps({"text": document(prefix)}) for _ in range(100)]
        (tmp_path / name / "0.jsonl").write_text("\n".join(rows))
    words = ["<|endoftext|>", "?", *(f"{prefix}{number}" for prefix in "ab" for number in range(20))]
    model = {"type": "WordLevel", "unk_token": "?", "vocab": {word: n for n, word in enumerate(words)}}
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(
        json.dumps({"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}})
    )

    options, saving = [tmp_path, "--tokenizer", tokenizer], ["--checkpoint", tmp_path / "checkpoint.pt"]
    first = run("language_model", *options, *saving, "--steps", 13)
    options += ["--anneal", 20, "--steps", 30, "--workers", 0]
    whole = meanwhile("language_model", *options)
    rest = run("language_model", *options, *saving, ranks=2)
    losses = figures("loss", whole.result())
    assert rest.startswith("step 13 ") and figures("loss", first + rest) == pytest.approx(losses, abs=1e-3)
    assert len(losses) == 30 and losses[-1] < losses[0] / 2
    looked = run("language_model", *options, "--look", 25)
    assert "row 11: " in looked and re.search(r"books, document \d+ of .*books-000.bin", looked)


def test_fine_tuning_learns_the_answers():
    output = run("fine_tuning")
    assert figures("loss", output)[-1] < 0.05 and min(figures("filled", output)) >= 0.99


def test_image_and_text_has_the_unpacked_loss_and_resumes_on_other_ranks(meanwhile, tmp_path):
    options, saving = [tmp_path / "data", "--workers", 0], ["--checkpoint", tmp_path / "checkpoint.pt"]
    first = run("image_and_text", *options, *saving, "--steps", 5)
    whole = meanwhile("image_and_text", *options, "--steps", 16)
    rest = run("image_and_text", *options, *saving, "--steps", 16, "--workers", 1, ranks=2)
    losses = figures("loss", whole.result())
    assert rest.startswith("step 5 ") and figures("loss", first + rest) == pytest.approx(losses, abs=1e-3)
    assert len(losses) == 16 and losses[-1] < losses[0] / 3
    assert figures("packed", rest) == pytest.approx(figures("one by one", rest), rel=1e-4)


def test_tables_score_each_row_once(tmp_path):
    import pyarrow.parquet

    rng = random.Random(0)
    houses = [(rng.randrange(200, 2000) / 10, rng.randrange(1, 7)) for _ in range(645)]
    rows = [{"price": 3 * area + 20 * rooms, "area": area, "rooms": rooms} for area, rooms in houses]
    lines = [f'"Köln; Süd";{row["area"]};{row["rooms"]};{row["price"]};' for row in rows[:300]]
    sheet = "\r\n".join(["town;area;rooms;price;", *lines, ";;;;", ""]).replace(".", ",")
    (tmp_path / "sheet.CSV").write_bytes(sheet.encode("utf-8-sig"))
    table = pyarrow.Table.from_pylist(rows[300:])
    pyarrow.parquet.write_table(table, tmp_path / "more.parquet", row_group_size=100)

    options = ["--features", "area", "rooms", "--target", "price", "--decimal", ","]
    output = run("tables", tmp_path, *options, ranks=2)
    assert output.count("129 of 645 rows scored") == 5  # three batches on one rank, two on the other
    assert figures("mean error", output)[-1] < 0.1
    (tmp_path / "more.parquet").unlink()
    assert "60 of 300 rows scored" in run("tables", tmp_path, *options)


@pytest.mark.parametrize("ranks", [2, 4])
def test_replica_groups(ranks):
    output = run("replica_groups", ranks=ranks)
    losses = figures("16 of 32 samples here, loss", output)
    assert len(losses) == 3 and losses[-1] < losses[0] / 2


@needs_fashion
def test_sharded_optimizer_continues_on_fewer_ranks(tmp_path):
    options = ["--limit", 6000, "--checkpoint", tmp_path / "checkpoint"]
    first = run("sharded_optimizer", *options, "--epochs", 1, ranks=2)
    shares = figures("keeps", first)
    assert len(shares) == 2 and all(45 <= share <= 55 for share in shares)
    second = run("sharded_optimizer", *options, "--epochs", 2, ranks=1)
    assert figures("epoch", second) == [1] and figures("keeps", second) == [100]
    assert figures("accuracy", second)[0] > max(75, *figures("accuracy", first))


@needs_fashion
@pytest.mark.parametrize("ranks", [None, 2])
def test_adaptive_batch_size_grows(ranks):
    output = run("adaptive_batch_size", "--limit", 12000, "--epochs", 2, ranks=ranks)
    sizes = figures("batch size", output)
    assert sizes[0] == 16 and sizes[-1] > 16
    assert figures("accuracy", output)[-1] > 75


def test_image_folder_learns_and_skips_a_bad_file(tmp_path):
    colours = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
    for part, names, count in [("train", colours, 20), ("val", ["green", "red"], 4)]:
        for name in names:
            (folder := tmp_path / part / name).mkdir(parents=True)
            for number in range(count):
                Image.new("RGB", (50 + number, 40), colours[name]).save(folder / f"{number}.jpg")
    (tmp_path / "val" / "red" / "empty.jpg").touch()
    output = run("image_folder", tmp_path / "train", tmp_path / "val", "--size", 16)
    assert "epoch 4: accuracy 100.0% on 8 images" in output
