"""Files cross to and from PyTorch, and saving is atomic."""

import argparse
import collections
import errno
import gc
import io
import os
import pickle
import resource
import weakref
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import distnn
from distnn import nn
from distnn.serialization import UnreadableFileError, get_safe_globals, load_pickle, safe_globals

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()
DIRECTIONS = pytest.mark.parametrize(
    ("writer", "reader"), [(distnn, torch), (torch, distnn), (distnn, distnn)], ids=lambda T: T.__name__
)


def crossed(writer, reader, obj, **options):
    stream = io.BytesIO()
    writer.save(obj, stream, **options)
    stream.seek(0)
    return reader.load(stream)


def facts(tensor):
    dtype = str(tensor.dtype).partition(".")[2]
    return dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad, type(tensor).__name__, tensor.tolist()


def of_every_dtype(T):
    return {name: T.tensor(np.arange(6).reshape(2, 3) % 5).to(getattr(T, name)) for name in DTYPES}


@DIRECTIONS
def test_tensors_keep_values_types_and_strides(writer, reader):
    base = writer.arange(24.0).reshape(2, 3, 4)
    tensors = [
        *of_every_dtype(writer).values(),
        *(base, base.permute(2, 0, 1), base[1, :, ::2], base[0, 0].expand(3, 4), base[1, 2, 3], base[:, :, None]),
        *(writer.empty(0, 3), writer.empty(0, dtype=writer.int64), writer.ones(300, requires_grad=True) * 2),
        writer.ones(2, 3, 4, 5).to(memory_format=writer.channels_last),
        *(writer.nn.Parameter(base), writer.nn.Parameter(base[0], requires_grad=False)),
    ]
    assert [facts(x) for x in crossed(writer, reader, tensors)] == [facts(x) for x in tensors]


@DIRECTIONS
def test_aliases_stay_aliases(writer, reader):
    base = writer.zeros(4, 6)
    whole, same, column, tail = crossed(writer, reader, [base, base, base[:, 1], base[2:]])
    assert whole is same and tail.storage_offset() == 12
    column += 1
    assert whole.sum() == 4 and tail.sum() == 2 and whole._version == 1


@DIRECTIONS
def test_plain_values_and_attributes(writer, reader):
    plain = [None, True, -(2**70), 1.5, "é", b"\xff", bytearray(b"a"), 1j, {1, 2}, {(1, "a"): [()]}]
    plain += [collections.OrderedDict(a=1), collections.Counter([3, 3])]
    assert crossed(writer, reader, plain) == plain
    own = [writer.Size([2, 3]), writer.bfloat16, writer.device("cuda:1")]
    loaded = crossed(writer, reader, own)
    assert loaded == [(2, 3), reader.bfloat16, reader.device("cuda:1")] and type(loaded[0]) is reader.Size
    for tensor in (writer.ones(2), writer.nn.Parameter(writer.ones(2))):
        tensor.note = "kept"
        loaded = crossed(writer, reader, tensor)
        assert loaded.note == "kept" and facts(loaded) == facts(tensor)


def test_what_pytorch_would_refuse_is_converted():
    loaded = crossed(distnn, torch, [np.float64(0.5), np.float32(2), np.int64(3), np.bool_(True), np.str_("a"), b""])
    assert loaded == [0.5, 2, 3, True, "a", b""] and list(map(type, loaded)) == [float, float, int, bool, str, bytes]


@DIRECTIONS
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_tensors(writer, reader):
    values, scales = writer.arange(-3.0, 3).reshape(2, 3), writer.tensor([0.5, 0.25, 2])
    tensors = [
        writer.quantize_per_tensor(values, 0.5, 9, writer.quint8),
        writer.quantize_per_channel(values, scales, writer.tensor([0, 1, -2]), 1, writer.qint8),
    ]
    for loaded, saved, dtype in zip(crossed(writer, reader, tensors), tensors, (reader.quint8, reader.qint8)):
        assert loaded.dtype is dtype and facts(loaded.int_repr()) == facts(saved.int_repr())
        assert loaded.dequantize().tolist() == saved.dequantize().tolist()


def test_a_sparse_gradient_is_saved_as_a_plain_tensor():
    table = nn.Embedding(3, 1, sparse=True)
    table(distnn.tensor([1])).sum().backward()
    assert crossed(distnn, torch, table.weight.grad).tolist() == [[0], [1], [0]]


def test_a_convolutions_result_is_saved_in_logical_order():
    result = nn.Conv2d(2, 3, 1)(distnn.randn(2, 2, 4, 5)).detach()
    assert facts(crossed(distnn, torch, result)) == facts(result)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("writer", [distnn, torch])
def test_numpy_and_other_values_in_every_protocol(writer, protocol):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.array(["ab", "c"]), np.empty((0, 2))]
    arrays += [np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2)]
    plain = [np.float32(2), range(3), frozenset([1]), slice(2), collections.defaultdict(list, a=[1]), writer.Size([2])]
    loaded = crossed(writer, distnn, [arrays, plain, writer.ones(2)], pickle_protocol=protocol)
    assert all(np.array_equal(*pair) and pair[0].flags.writeable for pair in zip(loaded[0], arrays))
    assert loaded[1] == plain and loaded[2].tolist() == [1, 1]


def trainer(T):
    model = T.nn.Sequential(T.nn.Linear(3, 4), T.nn.BatchNorm1d(4), T.nn.Linear(4, 1))
    optimizer = T.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    parts = model, optimizer, T.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            model(T.arange(15.0).reshape(5, 3).sin()).square().mean().backward()
            optimizer.step()
            parts[2].step()
        return np.concatenate([x.numpy().ravel() for x in model.state_dict().values()])

    return parts, train


@DIRECTIONS
def test_training_goes_on_in_the_other_framework(writer, reader):
    (saved, train), (fresh, resume) = trainer(writer), trainer(reader)
    train()
    states = crossed(writer, reader, [part.state_dict() for part in saved])
    assert states[0]._metadata == saved[0].state_dict()._metadata
    for part, state in zip(fresh, states):
        part.load_state_dict(state)
    np.testing.assert_allclose(resume(), train(), atol=1e-5)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.table(tokens))


class Marked(distnn.Tensor):
    pass


def test_whole_modules_load_once_admitted():
    model, tokens = Tied(), distnn.tensor([1, 4])
    with pytest.raises(pickle.UnpicklingError, match=r"Tied, .*Embedding, .*Linear.*safe_globals"):
        crossed(distnn, distnn, model)
    with safe_globals([Tied, nn.Embedding, nn.Linear]):
        loaded = crossed(distnn, distnn, model)
    assert distnn.equal(loaded(tokens), model(tokens)) and loaded.head.weight is loaded.table.weight
    assert not get_safe_globals()


def test_other_admitted_classes():
    values = [argparse.Namespace(rate=1), collections.deque([1], 3), distnn.ones(2).as_subclass(Marked)]
    with safe_globals([(argparse.Namespace, "argparse.Namespace"), collections.deque, Marked]):
        loaded = crossed(distnn, distnn, values)
    assert loaded[:2] == values[:2] and facts(loaded[2]) == facts(values[2])
    with pytest.raises(TypeError, match="expected a class"):
        distnn.serialization.add_safe_globals(["Tied"])


def test_what_distnn_lacks_is_named():
    for value, name in [(torch.ones(1, dtype=torch.uint16), "torch.uint16"), (torch.nn.ReLU(), "ReLU.*state_dict")]:
        with pytest.raises(UnreadableFileError, match=name):
            crossed(torch, distnn, value)


def test_the_old_format_and_a_recompressed_archive():
    base = torch.arange(6.0)
    loaded = crossed(torch, distnn, [base, base[2:], torch.tensor([7])], _use_new_zipfile_serialization=False)
    loaded[1] += 1
    assert [x.tolist() for x in loaded] == [[0, 1, 3, 4, 5, 6], [3, 4, 5, 6], [7]]
    stream, packed = io.BytesIO(), io.BytesIO()
    torch.save(base, stream)
    with zipfile.ZipFile(stream) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert distnn.load(io.BytesIO(packed.getvalue())).tolist() == base.tolist()


def test_map_location(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    torch.save(torch.ones(2), path := tmp_path / "gpu.pt")
    with pytest.raises(RuntimeError, match=r"cuda:1.*map_location='cpu'"):
        distnn.load(path)
    for place in ("cpu", distnn.device("cpu"), {"cuda:1": "cpu"}, lambda storage, location: storage):
        assert distnn.load(path, place).tolist() == [1, 1]


@DIRECTIONS
def test_mapped_files_are_aligned_and_never_changed(writer, reader, tmp_path):
    writer.save([writer.ones(3, dtype=writer.int8), writer.ones(5)], path := tmp_path / "a.pt")
    for _ in range(2):
        tensor = reader.load(path, mmap=True)[1]
        assert tensor.tolist() == [1] * 5 and tensor.data_ptr() % 64 == 0
        tensor += 1


def test_safetensors_both_ways(tmp_path):
    ours, theirs = (of_every_dtype(T) | {"scalar": T.tensor(2.0), "empty": T.empty(0, 2)} for T in (distnn, torch))
    path, expected = tmp_path / "a.safetensors", {name: facts(x) for name, x in theirs.items()}
    distnn.save(ours | {"float32": ours["float32"].t().contiguous().t()}, path)
    assert {name: facts(x) for name, x in safetensors.torch.load_file(path).items()} == expected
    safetensors.torch.save_file(theirs, path)
    for source in (path, io.BytesIO(path.read_bytes())):
        loaded = distnn.load(source)
        assert {name: facts(x) for name, x in loaded.items()} == expected
        assert loaded["float32"].add_(1).sum() == 16
    with pytest.raises(TypeError, match="int under the key 'epoch'"):
        distnn.save({"epoch": 1}, path)
    safetensors.torch.save_file({"wide": torch.ones(1, dtype=torch.uint32)}, path)
    with pytest.raises(UnreadableFileError, match="wide has the type U32"):
        distnn.load(path)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_failed_save_leaves_the_old_file(name, tmp_path):
    distnn.save({"x": distnn.ones(2)}, path := tmp_path / name)
    large, limits = {"x": distnn.empty(100_000)}, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            distnn.save(large, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises((pickle.PicklingError, TypeError)):
        distnn.save({"x": lambda: 0}, path)
    assert failure.value.errno == errno.EFBIG
    assert distnn.load(path)["x"].tolist() == [1, 1] and os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_saving_keeps_links_and_permissions(suffix, tmp_path):
    real, link = tmp_path / f"real{suffix}", tmp_path / f"link{suffix}"
    real.touch()
    real.chmod(0o640)
    link.symlink_to(real)
    distnn.save({"x": distnn.ones(1)}, link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640 and distnn.load(real)["x"] == 1
    with pytest.raises(RuntimeError, match=r"Parent directory .*absent does not exist"):
        distnn.save({}, tmp_path / "absent" / real.name)


def test_loaded_memory_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        storage = weakref.ref(crossed(distnn, distnn, distnn.ones(2))._storage)
        assert storage() is None
    finally:
        gc.enable()


def test_saving_to_a_pipe():
    readable, writable = os.pipe()
    with open(readable, "rb") as source:
        with open(writable, "wb") as sink:
            distnn.save(distnn.ones(3), sink)
        assert torch.load(io.BytesIO(source.read())).tolist() == [1, 1, 1]


@pytest.mark.parametrize(("encoding", "key"), [("latin1", "data"), ("bytes", b"data")])
def test_python_2_pickles_of_arrays(encoding, key):
    like_cifar = (
        b"\x80\x02}q\x01U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        b"K\x00tb\x89T\x02\x00\x00\x00\x07\xfetbs."
    )
    assert load_pickle(io.BytesIO(like_cifar), encoding)[key].tolist() == [[7, 254]]


@pytest.mark.parametrize("drawn", [0, 3, 700])
def test_a_generator_goes_on_from_pytorchs_state(drawn):
    theirs = torch.Generator().manual_seed(5)
    torch.randn(drawn, generator=theirs)
    ours = distnn.Generator().set_state(distnn.tensor(theirs.get_state().numpy()))
    np.testing.assert_allclose(distnn.randn(5, generator=ours).numpy(), torch.randn(5, generator=theirs), rtol=1e-5)
