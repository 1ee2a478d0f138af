import gzip
import random
import struct

import pytest
import torch
from reader_helpers import memory, routes

from datapipes.testing import assert_resumes, same


def bitwise_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    return crc ^ 0xFFFFFFFF


def framed(body):
    def checked(data):
        crc = bitwise_crc(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(body))) + checked(body)


@pytest.fixture(scope="module")
def message():
    """TensorFlow's `SequenceExample` as a class of the protobuf library, which is the reference here."""
    pytest.importorskip("google.protobuf")
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in {
        "Bytes": [("value", 12, True)],
        "Floats": [("value", 2, True)],
        "Ints": [("value", 3, True)],
        "Feature": [("bytes", "Bytes", False), ("floats", "Floats", False), ("ints", "Ints", False)],
        "Entry": [("key", 9, False), ("value", "Feature", False)],
        "Features": [("entries", "Entry", True)],
        "Steps": [("steps", "Feature", True)],
        "StepsEntry": [("key", 9, False), ("value", "Steps", False)],
        "Lists": [("entries", "StepsEntry", True)],
        "Example": [("context", "Features", False), ("lists", "Lists", False)],
    }.items():
        described = file.message_type.add(name=name)
        for number, (field, kind, repeated) in enumerate(fields, 1):
            typed = {"type": kind} if isinstance(kind, int) else {"type": 11, "type_name": f".{kind}"}
            described.field.add(name=field, number=number, label=3 if repeated else 1, **typed)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def encode(message, features, sequences=None):
    def feature(value):
        if isinstance(value, list):
            return {"bytes": {"value": value}}
        return {"floats" if value.is_floating_point() else "ints": {"value": value.tolist()}}

    lists = [{"key": k, "value": {"steps": list(map(feature, v))}} for k, v in (sequences or {}).items()]
    context = [{"key": key, "value": feature(value)} for key, value in features.items()]
    return message(context={"entries": context}, lists={"entries": lists}).SerializeToString()


def test_random_examples_come_back(message, tmp_path):
    rng = random.Random(0)

    def value():
        count, kind = rng.choice([0, 1, 3, 90]), rng.randrange(3)
        if kind == 0:
            return [rng.randbytes(rng.choice([0, 5, 200])) for _ in range(count)]
        if kind == 1:
            return torch.tensor([rng.uniform(-9, 9) for _ in range(count)], dtype=torch.float32)
        numbers = [rng.randint(-(2**63), 2**63 - 1) >> rng.randrange(64) for _ in range(count)]
        return torch.tensor(numbers, dtype=torch.int64)

    examples = [({"a": value(), "é": value()}, {"steps": [value(), value()]}) for _ in range(25)]
    data = b"".join(framed(encode(message, *example)) for example in examples)
    for files in routes(tmp_path / "a.tfrecord", data):
        assert same(list(files.load_from_tfrecord()), [{**a, **b} for a, b in examples])


def test_spec(message):
    features = {"x": torch.arange(4), "name": [b"a\0"], "grid": [b"a", b"b"], "unused": [b""]}
    files = memory(
        framed(encode(message, features, {"steps": [torch.ones(2)] * 3, "words": [[b"a"], [b"b"]]}))
    )
    spec = {
        "x": ((2, -1), torch.float64),
        "name": ((), None),
        "grid": ((2, 1), None),
        "steps": ((-1, 2), torch.int32),
        "words": ((-1,), None),
    }
    expected = {
        "x": torch.arange(4.0).double().reshape(2, 2),
        "name": b"a\0",
        "grid": [[b"a"], [b"b"]],
        "steps": torch.ones(3, 2).int(),
        "words": [b"a", b"b"],
    }
    assert same(list(files.load_from_tfrecord(spec)), [expected])
    for bad in ({"x": ((3,), torch.int64)}, {"absent": None}, {"name": ((), torch.int64)}):
        with pytest.raises(RuntimeError, match=rf"record 1 of data\.csv.*'{next(iter(bad))}'.*spec="):
            list(files.load_from_tfrecord(bad))


def test_any_damage_or_cut_is_noticed(message):
    records = [framed(encode(message, {"n": torch.tensor([n])})) for n in range(3)]
    data = b"".join(records)
    for at in range(len(data)):
        with pytest.raises(RuntimeError, match=r"data\.csv"):
            list(memory(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]).load_from_tfrecord())
        if at % len(records[0]):
            with pytest.raises(RuntimeError, match="truncated"):
                list(memory(data[:at]).load_from_tfrecord())
    damaged = memory(records[0] + records[1][:-4] + bytes(4) + records[2])
    assert [int(e["n"]) for e in assert_resumes(lambda: damaged.load_from_tfrecord(on_error="skip"))] == [
        0,
        2,
    ]
    with pytest.raises(RuntimeError, match="decompress"):
        list(memory(gzip.compress(data)).load_from_tfrecord())
    with pytest.raises(ValueError, match="max_size=5"):
        list(memory(data).load_from_tfrecord(max_size=5))


def test_fuzzed_messages_agree_with_protobuf_or_are_refused(message):
    rng, agreed = random.Random(0), 0
    body = encode(message, {"a": torch.arange(-6, 9), "b": torch.ones(2), "c": [b"xy", b"z"]})
    for _ in range(1500):
        data = bytearray(body)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            [example] = memory(framed(bytes(data))).load_from_tfrecord()
        except RuntimeError as error:
            assert "record 1 of data.csv" in str(error)
            continue
        reference = {}
        for entry in message.FromString(bytes(data)).context.entries:
            kinds = entry.value.ListFields()
            reference[entry.key] = list(kinds[-1][1].value) if kinds else []
        got = {key: value if isinstance(value, list) else value.tolist() for key, value in example.items()}
        assert same(got, reference), data
        agreed += 1
    assert agreed > 300
