"""A bad file gets a clear error, runs no code and takes little memory."""

import contextlib
import io
import json
import pickle
import resource
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distnn
from distnn.core.nesting import tensors_in
from distnn.serialization import UnreadableFileError, load_pickle

HEADROOM = 200 << 20


@contextlib.contextmanager
def memory_cap():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + HEADROOM, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def load(data):
    with memory_cap():
        return distnn.load(io.BytesIO(data))


def saved(T, obj, **options):
    T.save(obj, stream := io.BytesIO(), **options)
    return stream.getvalue()


def archive(pickled, storage=bytes(24), **declared):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        file.writestr("a/data.pkl", pickled)
        file.writestr("a/data/0", storage)
        for name, value in declared.items():
            setattr(file.getinfo("a/data/0"), name, value)
    return stream.getvalue()


def value(obj):
    """The instructions for a plain value."""
    return pickle.dumps(obj, 2)[2:-1]


def tensor(count=6, offset=0, shape=(6,), strides=(1,)):
    storage = b"(" + value("storage") + b"ctorch\nFloatStorage\n" + value("0") + value("cpu") + value(count) + b"tQ"
    return (
        b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"".join(map(value, (offset, shape, strides))) + b"\x89}tR"
    )


STATE = {"weight": torch.nn.Parameter(torch.ones(2, 3)), "rest": [torch.arange(4)[1:], {1}, np.arange(3), b"a", 0.5]}
FILES = {
    "zip": saved(torch, STATE),
    "legacy": saved(torch, STATE, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.numpy.save({"a": np.ones((2, 3), np.float32), "b": np.arange(4)}),
}
PICKLE = zipfile.ZipFile(io.BytesIO(FILES["zip"])).read("archive/data.pkl")
HUGE_HEADER = json.dumps({"a": {"dtype": "F32", "shape": [2**30], "data_offsets": [0, 2**32]}}).encode()
BAD_FILES = {
    "is empty": b"",
    "starts with b'<html>": b"<html>Not found</html>",
    "neither in PyTorch's format": pickle.dumps([1]),
    "not one from distnn.save": archive(b"").replace(b"data.pkl", b"word.xml"),
    "does not match its checksum": FILES["zip"].replace(b"weight", b"height"),
    "declares 4000000000 bytes but has 24": archive(tensor(count=10**9) + b"."),
    "declares more bytes than the file has": archive(tensor(count=10**9) + b".", file_size=4 * 10**9),
    "records declare 4000000": archive(tensor(count=10**9) + b".", file_size=4 * 10**9, compress_size=4 * 10**9),
    "needs 7 elements": archive(tensor(offset=1) + b"."),
    "none of them negative": archive(tensor(offset=5, strides=(-1,)) + b"."),
    "not a whole safetensors file": struct.pack("<Q", len(HUGE_HEADER)) + HUGE_HEADER + bytes(8),
    "only 1 remain": archive(b"\x8e" + struct.pack("<Q", 2**40) + b"."),
    "bytes cannot be made from a int": archive(b"cbuiltins\nbytearray\n" + value((2**40,)) + b"R."),
    "calls ndarray": archive(b"cnumpy\nndarray\n" + value((2**40,)) + b"R."),
    "NumPy values of type 'O8'": archive(pickle.dumps(np.array([None]))),
    "array declares 8000 bytes but has 56": archive(
        pickle.dumps(np.ones(7), 3).replace(b"K\x07\x85", b"M\xe8\x03\x85")
    ),
    "attributes of a Tensor": archive(tensor() + value({"_array": 0}) + b"b."),
    "attributes of a dtype": archive(b"ctorch\nfloat32\n" + value({"itemsize": 1}) + b"b."),
    "attributes of a function": archive(b"c_codecs\nencode\n" + value({"a": 1}) + b"b."),
    "a tensor's _array": archive(
        b"ctorch._utils\n_rebuild_parameter_with_state\n(" + tensor() + b"\x88}" + value({"_array": 0}) + b"tR."
    ),
    "items into a Tensor": archive(tensor() + b"K\x00K\x01s."),
    "key of more than": archive(b"})" + b"q\x00h\x00\x86" * 60 + b"Ns."),
    "far more data than it holds": archive(
        b"c_codecs\nencode\nq\x09" + value(("a" * 10**6,)) + b"q\x08" + b"h\x09h\x08R" * 1000 + b"."
    ),
    "lacks a tuple where one is due": archive(value(range(10**12)) + b"Q."),
    "instruction INST": archive(b"(ibuiltins\nlist\n."),
}


@pytest.mark.parametrize("complaint", BAD_FILES)
def test_the_error_names_the_file_and_the_fault(complaint, tmp_path):
    (path := tmp_path / "bad.pt").write_bytes(BAD_FILES[complaint])
    with pytest.raises(UnreadableFileError) as failure, memory_cap():
        distnn.load(path)
    assert complaint in str(failure.value) and "bad.pt" in str(failure.value)


def test_a_large_memo_number_costs_nothing():
    assert load(archive(b"K\x01r\xff\xff\xff\x7f.")) == 1


@pytest.mark.parametrize("protocol", [2, 4])
def test_no_code_runs(protocol, tmp_path):
    class MakesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(pickle.UnpicklingError, match=r"needs _?io\.open"):
        distnn.load(io.BytesIO(saved(torch, MakesFile(), pickle_protocol=protocol)), weights_only=False)
    with pytest.raises(pickle.UnpicklingError, match=r"needs _?io\.open"):
        load_pickle(io.BytesIO(pickle.dumps(MakesFile(), protocol)))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("kind", FILES)
def test_every_truncation_is_refused(kind):
    assert len(load(FILES[kind])) == 2
    with memory_cap():
        for size in range(len(FILES[kind])):
            with pytest.raises(UnreadableFileError):
                distnn.load(io.BytesIO(FILES[kind][:size]))


EDITS = st.lists(st.tuples(st.integers(0, 10**4), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3)


def edited(data, edits):
    data = bytearray(data)
    for place, new in edits:
        data[place % len(data) : place % len(data) + len(new)] = new
    return bytes(data)


@pytest.mark.parametrize("kind", [*FILES, "pickle"])
@settings(max_examples=250)
@given(edits=EDITS)
def test_a_changed_file_is_refused_or_gives_tensors_in_bounds(kind, edits):
    data = archive(edited(PICKLE, edits)) if kind == "pickle" else edited(FILES[kind], edits)
    try:
        loaded = load(data)
    except UnreadableFileError as error:
        assert str(error).startswith("cannot load the stream: ")
    else:
        for x in tensors_in(loaded):
            x.detach().as_strided(x.shape, x.stride())  # this checks the bounds


@given(st.integers(-1, 7), st.lists(st.tuples(st.integers(1, 4), st.integers(-1, 4)), max_size=3))
def test_a_view_loads_exactly_if_it_is_in_bounds(offset, axes):
    shape, strides = (tuple(axis[side] for axis in axes) for side in (0, 1))
    data = archive(tensor(6, offset, shape, strides) + b".", np.arange(6, dtype=np.float32).tobytes())
    try:
        expected = torch.arange(6.0).as_strided(shape, strides, offset)
    except RuntimeError:
        with pytest.raises(UnreadableFileError):
            load(data)
    else:
        assert load(data).tolist() == expected.tolist()


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
VALUES = st.recursive(
    ATOMS | st.sets(ATOMS) | st.frozensets(ATOMS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS | st.tuples(ATOMS), inner),
    max_leaves=12,
)


@given(VALUES, st.integers(2, 5))
def test_plain_values_come_back(obj, protocol):
    assert load_pickle(io.BytesIO(pickle.dumps(obj, protocol))) == obj
    assert load(saved(distnn, obj, pickle_protocol=protocol)) == obj
