"""A download gives the whole of one version of a file, or an error."""

import os
import random
from dataclasses import replace

import pytest
from file_server import EARLIER, NOW, Answer, file_server
from storage_files import story

from datapipes.iter import IterableWrapper

BODY = random.Random(0).randbytes(600_000)
OTHER = random.Random(1).randbytes(len(BODY))
GOOD = Answer(BODY, {"ETag": '"1"'})
# Set it higher for a long run.
RUNS = int(os.environ.get("DOWNLOAD_RUNS", 200))


@pytest.fixture
def server(monkeypatch):
    with file_server(monkeypatch) as server:
        yield server


def opened(server, **options):
    [(_, stream)] = IterableWrapper([server.url]).read_from_http(**options)
    return stream


def fetch(server, **options):
    return opened(server, **options).read()


VALIDATORS = {
    "strong": lambda n: {"ETag": f'"{n}"', "Last-Modified": NOW},
    "date": lambda n: {"Last-Modified": f"Sun, 06 Nov 1994 08:00:{n:02} GMT"},
    "weak": lambda n: {"ETag": 'W/"same"', "Last-Modified": EARLIER},
    "date of this second": lambda n: {"Last-Modified": NOW},
    "none": lambda n: {},
}


class Unreliable:
    """Draws a kind of server, and then a fault for each of its first requests."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.versions = [rng.randbytes(rng.choice([0, 1, 100, 5_000, 262_144, 300_000, 600_000]))]
        self.validators = VALIDATORS[rng.choice(list(VALIDATORS))]
        self.changes, self.if_range, self.faults = rng.random() < 0.5, rng.random() < 0.8, rng.randrange(6)

    def change(self):
        rng, old = self.rng, self.versions[-1]
        at = rng.randrange(len(old) + 1)
        new = [
            rng.randbytes(len(old)),
            old[:at] + rng.randbytes(len(old) - at),
            rng.randbytes(at // 9) + old[at // 9 : at] + rng.randbytes(len(old) - at),
            old + rng.randbytes(at),
            old[:at],
        ]
        self.versions.append(rng.choice(new))

    def __call__(self, request):
        rng = self.rng
        if self.changes and rng.random() < 0.4:
            self.change()
        body = self.versions[-1]
        answer = Answer(body, self.validators(len(self.versions)), if_range=self.if_range)
        answer.ranges, answer.total = rng.random() < 0.8, rng.random() < 0.7
        answer.framing, answer.chunk = rng.choice(["length", "chunks"]), rng.choice([999, 65_536, 10**6])
        answer.most, answer.early = rng.choice([None, len(body) // 4 + 1]), rng.choice([0, 0, 7, 10**6])
        answer.delay = rng.choice([0, 0, 0, 0.002])
        if not self.faults:
            return answer
        self.faults -= 1
        fault = rng.choices(["cut", "last chunk", "head", "status", "stall"], [20, 4, 3, 5, 0.1])[0]
        if fault == "status":
            return Answer(b"later", {"Retry-After": "0"}, rng.choice([202, 408, 429, 500, 503]))
        if fault == "head":
            return replace(answer, cut_head=rng.choice([0, 5, 21, 40]))
        cut = len(body) if fault == "last chunk" else rng.randrange(len(body) + 1)
        return replace(answer, cut=cut, stalls=fault == "stall")


def test_the_result_is_one_whole_version_or_an_error(server):
    outcomes = set()
    for seed in range(RUNS):
        server.answer = model = Unreliable(seed)
        server.seen.clear()
        rng, data = random.Random(-seed), b""
        try:
            stream = opened(server, retries=8, timeout=0.3)
            while piece := stream.read(rng.choice([1, 100_000, 262_144])):
                data += piece
                if rng.random() < 0.3 and hasattr(stream, "raw"):  # a small file has come whole
                    stream.raw.suspend()
        except OSError as error:
            assert len(model.versions) > 1, f"seed {seed}: the file never changed, but {error}"
            assert any(version.startswith(data) for version in model.versions), f"seed {seed}"
            outcomes.add("error")
        else:
            assert any(data == version for version in model.versions), f"seed {seed}"
            outcomes.add("first" if data == model.versions[0] else "later")
        for request in server.seen:
            assert ("Range" in request) == ("If-Range" in request)
            assert request.get("If-Range") not in ('W/"same"', NOW)
    assert outcomes == {"error", "first", "later"}


@pytest.mark.parametrize(
    "answer",
    [
        Answer(b"later", status=202),
        Answer(status=204),
        Answer(status=304),
        Answer(BODY[:9], {"Content-Range": "bytes 0-8/600000"}, 206),
        Answer(BODY[-9:], {"Content-Range": "bytes 599991-599999/600000", "ETag": '"1"'}, 206),
        Answer(BODY[:9], {"Content-Range": "bytes 0-599999/600000"}, 206),
        Answer(BODY[:9], status=206),
        replace(GOOD, cut_head=21),
    ],
)
def test_what_is_not_the_file_is_not_cached(server, tmp_path, answer):
    server.play(answer)
    pipe = IterableWrapper([server.url]).on_disk_cache(lambda url: tmp_path / "file").read_from_http()
    pipe = pipe.end_caching(same_filepath_fn=True)
    with pytest.raises(OSError) as caught:
        list(pipe)
    assert server.url in story(caught)
    server.play(GOOD)
    assert list(pipe) and (tmp_path / "file").read_bytes() == BODY


@pytest.mark.parametrize("total", [True, False])
@pytest.mark.parametrize("validator", [{"ETag": '"1"'}, {"Last-Modified": EARLIER}])
def test_parts_are_asked_for_until_the_end(server, total, validator):
    answer = Answer(BODY, validator, framing="chunks", most=100_000, total=total)
    server.play(*[replace(answer, cut=70_000)] * 2, answer)
    assert fetch(server, retries=1) == BODY
    ranged = [seen for seen in server.seen if "Range" in seen]
    assert ranged[-2 + total]["Range"] == "bytes=570000-" and len(ranged) >= 6
    assert {seen["If-Range"] for seen in ranged} == set(validator.values())


@pytest.mark.parametrize("kind", ["weak", "date of this second", "none"])
def test_without_a_strong_validator_the_start_is_compared(server, kind):
    answer = Answer(BODY, VALIDATORS[kind](0))
    server.play(replace(answer, cut=300_000), answer)
    assert fetch(server) == BODY
    server.play(replace(answer, cut=300_000), replace(answer, body=OTHER))
    with pytest.raises(OSError, match="changed"):
        fetch(server)


@pytest.mark.parametrize("headers", [{}, {"ETag": '"1"', "Content-Encoding": "gzip"}])
def test_a_part_that_does_not_prove_its_version_is_not_joined(server, headers):
    server.play(replace(GOOD, cut=300_000), Answer(OTHER, headers, if_range=False))
    with pytest.raises(OSError, match="changed"):
        fetch(server)


def test_a_suspended_download_that_has_all_its_bytes_ends(server):
    server.play(replace(GOOD, body=BODY[:262_144], framing="chunks"))
    stream = opened(server)
    stream.raw.suspend()
    assert stream.read() == BODY[:262_144]
    assert server.seen[1]["Range"] == "bytes=262144-"


def test_the_end_of_a_body_without_length_or_chunks_is_confirmed(server):
    answer = Answer(BODY, {"ETag": '"1"', "Accept-Ranges": "bytes"}, framing="close")
    for first in (answer, replace(answer, cut=1000)):
        server.play(first, answer)
        assert fetch(server) == BODY
    server.play(Answer(BODY, framing="close"))
    assert fetch(server) == BODY and len(server.seen) == 1


def test_a_range_of_the_users_is_given_whole(server):
    headers = {"Range": "bytes=10-400009"}
    server.play(replace(GOOD, cut=300_000), GOOD)
    assert fetch(server, headers=headers) == BODY[10:400_010]
    server.play(replace(GOOD, most=5))
    with pytest.raises(OSError, match="bytes 10-14"):
        fetch(server, headers=headers)


@pytest.mark.parametrize(
    "asked, seconds",
    [
        ("300", 300),
        ("Sun, 06 Nov 1994 08:51:37 GMT", 120),
        ("Sunday, 06-Nov-94 08:51:37 GMT", 120),
        ("Sun Nov  6 08:51:37 1994", 120),
        (EARLIER, 0),
        ("soon", 0),
        ("601", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_retry_after_is_honoured_up_to_a_limit(server, monkeypatch, asked, seconds):
    monkeypatch.setattr("datapipes._errors.retry.time.sleep", (slept := []).append)
    server.play(Answer(headers={"Retry-After": asked}, status=503), GOOD)
    if seconds is None:
        with pytest.raises(OSError, match="503") as caught:
            fetch(server)
        assert "at most 600" in story(caught) and not slept
    else:
        assert fetch(server) == BODY and slept == [seconds]
