"""Event files, read with TensorBoard's reader and compared with those that PyTorch writes."""

import inspect
import io
import sys

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.mesh.metadata import parse_plugin_metadata
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import distnn
from distnn import nn
from distnn.utils.tensorboard import SummaryWriter
from ranks import launch, run, write_script

NORMAL = np.random.default_rng(0).standard_normal((10, 3, 8, 8)).astype(np.float32)
UNIFORM = np.random.default_rng(1).random(50).astype(np.float32)

CALLS = {
    "scalar": lambda w, t: w.add_scalar("training loss (a/b)", t([1.5]).requires_grad_(), t(3), 12.0),
    "number": lambda w, t: w.add_scalar("n", 7),
    "bfloat16": lambda w, t: w.add_scalar("n", t(0.25).bfloat16(), 1),
    "scalars": lambda w, t: w.add_scalars("a/b", {"train": 1.0, "test": t(2.0)}, 4),
    "histogram": lambda w, t: w.add_histogram("the weights", t(NORMAL), 2),
    "histogram bins": lambda w, t: w.add_histogram("h", NORMAL, 2, bins="auto", max_bins=5),
    "raw histogram": lambda w, t: w.add_histogram_raw("h", 0, 2, 3, 4, 5, [1, 2], [2, 1], 6),
    "clipped image": lambda w, t: w.add_image("an image", t(NORMAL[0]), 1),
    "grey image": lambda w, t: w.add_image("i", t(NORMAL[0, 0]), dataformats="HW"),
    "byte image": lambda w, t: w.add_image("i", (UNIFORM[:48] * 255).astype("u1").reshape(4, 4, 3), 0, None, "HWC"),
    "images": lambda w, t: w.add_images("i", t(NORMAL[:, :1])),
    "boxes": lambda w, t: w.add_image_with_boxes("i", t(NORMAL[0]), t([[1.0, 1, 5, 6]]), rescale=2),
    "audio": lambda w, t: w.add_audio("a", t(UNIFORM[None]), 1, 8000),
    "text": lambda w, t: w.add_text("a note", "größer", 5),
    "curve": lambda w, t: w.add_pr_curve("c", t(UNIFORM[::-1] > 0.5), t(UNIFORM), 1, 11),
    "raw curve": lambda w, t: w.add_pr_curve_raw("c", *UNIFORM[:30].reshape(6, 5), 1, 5),
    "margin chart": lambda w, t: w.add_custom_scalars_marginchart(["a", "b", "c"]),
    "multiline chart": lambda w, t: w.add_custom_scalars_multilinechart(["a", "b"]),
}


def events_under(folder):
    """By run, without each file's header."""
    return {
        str(path.parent.relative_to(folder)): list(LegacyEventFileLoader(str(path)).Load())[1:]
        for path in folder.rglob("events.*")
    }


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def from_both(call, folder):
    for library, writer in ((distnn, SummaryWriter), (torch, TorchWriter)):
        with writer(folder / library.__name__) as opened:
            call(opened, library.tensor)
        yield events_under(folder / library.__name__)


@pytest.mark.parametrize("name", CALLS)
def test_events_equal_pytorchs(name, tmp_path):
    ours, theirs = (
        {run: [(event.step, event.summary) for event in events] for run, events in found.items()}
        for found in from_both(CALLS[name], tmp_path)
    )
    assert any(ours.values()) and ours == theirs


def test_signatures_are_pytorchs():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    for name in ["__init__", *(name for name in dir(SummaryWriter) if name.startswith("add_"))]:
        assert parameters(getattr(SummaryWriter, name)) == parameters(getattr(TorchWriter, name))


def test_hparams_equal_pytorchs(tmp_path):
    def call(writer, tensor):
        values = {"rate": 0.1, "name": "sgd", "layers": 3, "none": None}
        writer.add_hparams(values, {"accuracy": tensor(0.5)}, {"name": ["sgd", "adam"]}, "trial")

    ours, theirs = ([event.summary.value[0] for event in found["trial"]] for found in from_both(call, tmp_path))
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine.tag, mine.simple_value) == (other.tag, other.simple_value)
        first, second = (HParamsPluginData.FromString(x.metadata.plugin_data.content) for x in (mine, other))
        assert first == second


def test_tensors_video_and_meshes(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("exact", 0.1, 1, 99.0, new_style=True, double_precision=True)
        writer.add_tensor("tensor", distnn.arange(6).view(2, 3))
        writer.add_video("video", NORMAL.reshape(2, 5, 3, 8, 8))
        writer.add_mesh("mesh", distnn.ones(1, 4, 3))
    exact, tensor, video, mesh = events_under(tmp_path)["."]
    assert exact.wall_time == 99 and exact.summary.value[0].tensor.double_val == [0.1]
    assert tensor.summary.value[0].tensor.int64_val == list(range(6))
    gif = Image.open(io.BytesIO(video.summary.value[0].image.encoded_image_string))
    assert (gif.size, gif.n_frames) == ((16, 8), 5)
    assert parse_plugin_metadata(mesh.summary.value[0].metadata.plugin_data.content).shape == [1, 4, 3]


def test_embedding(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for _ in range(2):
            writer.add_embedding(distnn.tensor(NORMAL[:, 0, 0]), distnn.arange(10), NORMAL, 3, 'a/"b"')
    (entry,) = text_format.Parse((tmp_path / "projector_config.pbtxt").read_text(), ProjectorConfig()).embeddings
    sprite = np.asarray(Image.open(tmp_path / entry.sprite.image_path))
    assert sprite.shape == (32, 32, 3) and sprite[:8].any() and not sprite[24:].any()
    assert entry.tensor_name == 'a/"b":00003'
    np.testing.assert_array_equal(np.loadtxt(tmp_path / entry.tensor_path, np.float32), NORMAL[:, 0, 0])
    assert (tmp_path / entry.metadata_path).read_text().split() == list("0123456789")


def test_graph_joins_input_to_output_through_the_layers(tmp_path):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), nn.LSTM(4, 2))
    with SummaryWriter(tmp_path) as writer, distnn.no_grad():
        writer.add_graph(model, distnn.ones(5, 3))
    graph = read(tmp_path).Graph()
    nodes = {node.name: node for node in graph.node}
    assert len(nodes) == len(graph.node) and model.training and not model[1][1].running_mean.any()
    behind = ["output/y"]
    for name in behind:
        behind += nodes[name].input
    assert {"input/x", "Sequential/ReLU[0]/Relu", "Sequential/Sequential[1]/Linear[0]/weight"} <= set(behind)
    assert [dim.size for dim in nodes["output/y"].attr["_output_shapes"].list.shape[0].dim] == [5, 2]


def test_purging_and_writing_after_close(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(4):
            writer.add_scalar("x", 0, step)
    with SummaryWriter(tmp_path, purge_step=2) as writer:
        writer.add_scalar("x", 1, 2)
    writer.add_scalar("x", 2, 3)
    writer.close()
    assert [(each.step, each.value) for each in read(tmp_path).Scalars("x")] == [(0, 0), (1, 0), (2, 1), (3, 2)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.add_scalar("x", distnn.ones(2)), AssertionError, r"shape \[2\]"),
        (lambda w: w.add_scalar("x", None), NotImplementedError, "NoneType"),
        (lambda w: w.add_image("x", NORMAL), AssertionError, "dataformats='CHW'"),
        (lambda w: w.add_image("x", np.ones((8, 8, 3))), TypeError, "1, 3 or 4 channels"),
        (lambda w: w.add_histogram("x", distnn.full((3,), distnn.nan)), ValueError, "no finite value"),
        (lambda w: w.add_hparams({"x": [1]}, {}), ValueError, "hyperparameter 'x'"),
        (lambda w: w.add_embedding(np.ones((3, 2)), ["a"]), AssertionError, "1 entries for 3"),
        (lambda w: SummaryWriter("remote://folder"), ValueError, "local folder"),
    ],
)
def test_bad_input(call, error, message, tmp_path):
    with SummaryWriter(tmp_path) as writer, pytest.raises(error, match=message):
        call(writer)


def test_ranks_share_a_folder_without_pytorch_and_without_closing(tmp_path):
    body = """
        from distnn.utils.tensorboard import SummaryWriter
        dist.init_process_group()
        writer = SummaryWriter(sys.argv[1])
        writer.add_scalar("rank", distnn.tensor(dist.get_rank()), dist.get_rank())
        writer.add_images("images", distnn.zeros(2, 3, 4, 4))
        writer.add_histogram("histogram", distnn.zeros(4))
        writer.add_embedding(distnn.zeros(2, 3), label_img=distnn.zeros(2, 3, 4, 4))
        assert "torch" not in sys.modules
        dist.destroy_process_group()
        os._exit(0)
    """
    job = launch(write_script(tmp_path, body), arguments=[tmp_path / "log"])
    assert job.status == 0, job.text
    assert sorted(each.value for each in read(tmp_path / "log").Scalars("rank")) == [0, 1]
    assert len(list(tmp_path.rglob("tensors.tsv"))) == 2


def test_missing_extra():
    job = run([sys.executable, "-c", "import sys; sys.modules['tensorboardX'] = None; import distnn.utils.tensorboard"])
    assert job.status and "pip install 'distnn[tensorboard]'" in job.text
