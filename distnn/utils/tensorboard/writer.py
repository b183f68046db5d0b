"""`SummaryWriter`."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from distnn import distributed
from distnn.utils.tensorboard import encoding
from distnn.utils.tensorboard.encoding import as_array
from distnn.utils.tensorboard.graph import graph_of
from distnn.utils.tensorboard.library import EventsWriter, embedding, event_pb2, summary, utils

_file_numbers = itertools.count()


class SummaryWriter:
    """Writes event files under `log_dir`, by default `runs/<date>_<host><comment>`.

    Each event reaches its file before the call returns, so a killed job loses none, and the limits `max_queue` and
    `flush_secs` always hold. Every writer has files of its own, so several ranks can share a folder.
    `purge_step` makes TensorBoard forget what earlier writers logged from that step on.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        default = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
        self.log_dir: Any = log_dir or default
        if "://" in str(self.log_dir):
            raise ValueError(f"log_dir must be a local folder, but is {self.log_dir!r}")
        self.max_queue, self.flush_secs, self.filename_suffix = max_queue, flush_secs, filename_suffix
        self._folder = Path(self.log_dir).absolute()
        self._files: dict[str, Any] = {}  # by run: a sub-folder, or "" for the folder itself
        self._lock = threading.Lock()
        self._file_of("").flush()
        if purge_step is not None:
            self._write(purge_step, None, file_version="brain.Event:2")
            self._write(purge_step, None, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def _file_of(self, run: str) -> Any:
        if run not in self._files:
            folder = self._folder / run.lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            suffix = f".{os.getpid()}.{next(_file_numbers):04}{self.filename_suffix}"  # after the time and the host
            self._files[run] = EventsWriter(str(folder / "events"), suffix)
        return self._files[run]

    def _write(self, step: Any, walltime: float | None, run: str = "", **content: Any) -> None:
        event = event_pb2.Event(
            step=0 if step is None else int(step), wall_time=time.time() if walltime is None else walltime, **content
        )
        with self._lock:
            file = self._file_of(run)
            file.write_event(event)
            file.flush()

    def get_logdir(self) -> Any:
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        self._write(global_step, walltime, summary=encoding.scalar(tag, scalar_value, new_style, double_precision))

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Several curves in one chart. Each is a run of its own."""
        walltime = time.time() if walltime is None else walltime
        for tag, value in tag_scalar_dict.items():
            run = f"{main_tag.replace('/', '_')}_{tag}"
            self._write(global_step, walltime, run, summary=encoding.scalar(main_tag, value))

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        hparam_domain_discrete: dict[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        if not isinstance(hparam_dict, dict) or not isinstance(metric_dict, dict):
            raise TypeError(f"add_hparams takes two dicts, but got {type(hparam_dict)} and {type(metric_dict)}")
        messages = encoding.hparams(hparam_dict, metric_dict, hparam_domain_discrete or {})
        messages += [encoding.scalar(name, value) for name, value in metric_dict.items()]
        with SummaryWriter(self._folder / (run_name or str(time.time()))) as run:
            for message in messages:
                run._write(global_step, None, summary=message)

    def add_tensor(self, tag: str, tensor: Any, global_step: int | None = None, walltime: float | None = None) -> None:
        self._write(global_step, walltime, summary=encoding.tensor(tag, as_array(tensor)))

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """`bins` is "tensorflow", or anything that `numpy.histogram` takes."""
        self._write(global_step, walltime, summary=encoding.histogram(tag, values, bins, max_bins))

    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        if len(bucket_limits) != len(bucket_counts):
            raise ValueError(f"got {len(bucket_limits)} bucket limits for {len(bucket_counts)} counts")
        parts = (min, max, num, sum, sum_squares, bucket_limits, bucket_counts)
        self._write(global_step, walltime, summary=summary.histogram_raw(tag, *(as_array(x).tolist() for x in parts)))

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Pixels are uint8, or else are clipped to [0, 1]."""
        self._write(global_step, walltime, summary=encoding.image(tag, img_tensor, dataformats))

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """A batch, as a grid of eight columns."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: str | Sequence[str] | None = None,
    ) -> None:
        """`box_tensor` is (boxes, 4): left, top, right, bottom. Labels are drawn if there is one for each box."""
        boxes, labels = as_array(box_tensor), [labels] if isinstance(labels, str) else labels
        if labels is not None and len(labels) != len(boxes):
            labels = None
        message = encoding.image(tag, img_tensor, dataformats, rescale=rescale, rois=boxes, labels=labels)
        self._write(global_step, walltime, summary=message)

    def add_figure(
        self, tag: str, figure: Any, global_step: int | None = None, close: bool = True, walltime: float | None = None
    ) -> None:
        """A Matplotlib figure, or a list of them."""
        dataformats = "NCHW" if isinstance(figure, list) else "CHW"
        self.add_image(tag, utils.figure_to_image(figure, close), global_step, walltime, dataformats)

    def add_video(
        self, tag: str, vid_tensor: Any, global_step: int | None = None, fps: float = 4, walltime: float | None = None
    ) -> None:
        """`vid_tensor` is (N, T, C, H, W)."""
        self._write(global_step, walltime, summary=encoding.video(tag, vid_tensor, fps))

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: int | None = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """`snd_tensor` is (1, L), within [-1, 1]."""
        self._write(global_step, walltime, summary=encoding.audio(tag, snd_tensor, sample_rate))

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        self._write(global_step, walltime, summary=summary.text(tag, text_string))

    def add_graph(
        self, model: Any, input_to_model: Any = None, verbose: bool = False, use_strict_trace: bool = True
    ) -> None:
        """The ops of one pass in eval mode that depend on a floating-point input or a trainable parameter.

        The model may return any nesting of tensors, whatever `use_strict_trace` says.
        """
        if input_to_model is None:
            raise ValueError("add_graph runs the model, so it needs input_to_model")
        graph = graph_of(model, input_to_model)
        if verbose:
            print(graph)
        self._write(None, None, graph_def=graph.SerializeToString())

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: int | None = None,
        tag: str = "default",
        metadata_header: list[str] | None = None,
    ) -> None:
        """Points (N, D) for the projector, with N labels and (N, C, H, H) images. Ranks but 0 add to `tag`."""
        points, images = as_array(mat), None if label_img is None else as_array(label_img)
        if points.ndim != 2:
            raise AssertionError(f"the embedding {tag!r} must have shape (N, D), but has {list(points.shape)}")
        for name, labels in (("metadata", metadata), ("label_img", images)):
            if labels is not None and len(labels) != len(points):
                raise AssertionError(f"{name} has {len(labels)} entries for {len(points)} points")
        if distributed.is_initialized() and distributed.get_rank():
            tag = f"{tag}_rank{distributed.get_rank()}"
        step = int(global_step or 0)
        subfolder = f"{step:05}/{quote(tag, safe=' ')}"
        folder = self._folder / subfolder
        is_listed = (folder / "tensors.tsv").exists()
        folder.mkdir(parents=True, exist_ok=True)
        if metadata is not None:
            rows = metadata.tolist() if hasattr(metadata, "tolist") else list(metadata)
            embedding.make_tsv(rows, str(folder), metadata_header)
        if images is not None:
            embedding.make_sprite(encoding.sprite_cells(images), str(folder))
        embedding.make_mat(points, str(folder))
        if not is_listed:
            name = tag.replace("\\", "\\\\").replace('"', '\\"')
            embedding.append_pbtxt(metadata, images, str(self._folder), subfolder, step, name)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: int | None = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """`labels` are 0 or 1, and `predictions` the probabilities of 1."""
        weights = None if weights is None else as_array(weights)
        message = summary.pr_curve(tag, as_array(labels), as_array(predictions), num_thresholds, weights)
        self._write(global_step, walltime, summary=message)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: int | None = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        counts = (true_positive_counts, false_positive_counts, true_negative_counts, false_negative_counts)
        message = summary.pr_curve_raw(tag, *map(as_array, (*counts, precision, recall)), num_thresholds, weights)
        self._write(global_step, walltime, summary=message)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        """`layout` is {category: {title: ["Multiline" or "Margin", tags]}}."""
        self._write(None, None, summary=summary.custom_scalars(layout))

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        if len(tags) != 3:
            raise AssertionError(f"a margin chart takes the tags of a value and its two bounds, but got {tags}")
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """`vertices`, `colors` and `faces` are (B, N, 3)."""
        arrays = [None if part is None else as_array(part) for part in (vertices, colors, faces)]
        self._write(global_step, walltime, summary=summary.mesh(tag, *arrays, config_dict))

    def flush(self) -> None:
        """Wait for an event that another thread is writing. All others are in their files."""
        with self._lock:
            pass

    def close(self) -> None:
        """A later event opens a new file."""
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
