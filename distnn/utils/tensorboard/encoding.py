"""Values as `Summary` messages, where tensorboardX's own differ from PyTorch's or need further packages."""

import io
import math
import warnings
import wave
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.tensor import Tensor
from distnn.utils.tensorboard.library import Image, plugin_hparams_pb2, summary, summary_pb2, tensor_pb2, utils

Summary = summary_pb2.Summary

_TENSOR_FIELDS = {
    "float16": ("DT_FLOAT", "float_val"),
    "float32": ("DT_FLOAT", "float_val"),
    "float64": ("DT_DOUBLE", "double_val"),
    "bool": ("DT_BOOL", "bool_val"),
    "uint8": ("DT_UINT8", "int_val"),
    "int8": ("DT_INT8", "int_val"),
    "int16": ("DT_INT16", "int_val"),
    "int32": ("DT_INT32", "int_val"),
    "int64": ("DT_INT64", "int64_val"),
}


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype is dtypes.bfloat16 else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise NotImplementedError(f"expected a tensor, an array or a number, but got {type(value).__name__}")
    return array


def _single(tag: str, **content: Any) -> Any:
    """tensorboardX's functions would replace spaces and punctuation in the tag."""
    return Summary(value=[Summary.Value(tag=tag, **content)])


def tensor(tag: str, array: np.ndarray, plugin: str = "tensor") -> Any:
    dtype, field = _TENSOR_FIELDS[array.dtype.name]
    shape = {"dim": [{"size": size} for size in array.shape]}
    content = tensor_pb2.TensorProto(dtype=dtype, tensor_shape=shape, **{field: array.ravel().tolist()})
    return _single(tag, tensor=content, metadata={"plugin_data": {"plugin_name": plugin}})


def scalar(tag: str, value: Any, new_style: bool = False, double_precision: bool = False) -> Any:
    array = as_array(value)
    if array.size != 1:
        raise AssertionError(f"the scalar {tag!r} must have one element, but has shape {list(array.shape)}")
    if new_style:
        return tensor(tag, array.reshape(()).astype(np.float64 if double_precision else np.float32), "scalars")
    return _single(tag, simple_value=float(array.item()))


def _default_bins() -> np.ndarray:
    """TensorFlow's: each a tenth wider than the last, from 1e-12 to 1e20 on both sides of zero."""
    edges = np.cumprod([1e-12] + [1.1] * 773)
    return np.concatenate([-edges[::-1], [0], edges])


DEFAULT_BINS = _default_bins()


def histogram(tag: str, values: Any, bins: Any, max_bins: int | None) -> Any:
    array = as_array(values).astype(np.float64)
    if not np.isfinite(array).any():
        raise ValueError(f"the histogram {tag!r} has no finite value among its {array.size}")
    if isinstance(bins, Tensor):
        bins = as_array(bins)
    elif isinstance(bins, str) and bins == "tensorflow":
        bins = DEFAULT_BINS
    return _single(tag, histo=summary.make_histogram(array, bins, max_bins))


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    return (np.nan_to_num(pixels.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)


def image(tag: str, pixels: Any, dataformats: str, **drawing: Any) -> Any:
    array, axes = as_array(pixels), dataformats.upper()
    if array.ndim != len(axes) or "".join(sorted(axes)) not in ("HW", "CHW", "CHNW"):
        raise AssertionError(f"the image {tag!r} of shape {list(array.shape)} does not fit dataformats={dataformats!r}")
    if "C" in axes and array.shape[axes.index("C")] not in (1, 3, 4):
        raise TypeError(
            f"an image has 1, 3 or 4 channels, but {tag!r} has shape {list(array.shape)} as {dataformats!r}"
        )
    return _single(tag, image=summary.make_image(utils.convert_to_HWC(_as_bytes(array), axes), **drawing))


def sprite_cells(images: np.ndarray) -> np.ndarray:
    """(N, C, H, W), with black images to fill a square: tensorboardX leaves the rest of its sheet uninitialised."""
    blanks = math.ceil(math.sqrt(len(images))) ** 2 - len(images)
    return np.pad(_as_bytes(images) / 255, [(0, blanks), (0, 0), (0, 0), (0, 0)])


def video(tag: str, clips: Any, fps: float) -> Any:
    """(N, T, C, H, W), as one GIF of the clips side by side."""
    array = _as_bytes(as_array(clips))
    if array.ndim != 5:
        raise ValueError(f"the video {tag!r} must have shape (N, T, C, H, W), but has {list(array.shape)}")
    first, *others = (Image.fromarray(utils.convert_to_HWC(frames, "NCHW")) for frames in array.swapaxes(0, 1))
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=1000 / fps, loop=0)
    size = {"height": first.height, "width": first.width, "colorspace": 3}
    return _single(tag, image=Summary.Image(encoded_image_string=file.getvalue(), **size))


def audio(tag: str, sound: Any, sample_rate: int) -> Any:
    samples = np.atleast_1d(as_array(sound).squeeze())
    if samples.ndim != 1:
        raise AssertionError(f"the sound {tag!r} must have one channel, but has shape {list(samples.shape)}")
    if np.abs(samples).max() > 1:
        warnings.warn(f"the sound {tag!r} is clipped to [-1, 1]", stacklevel=3)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, sample_rate, len(samples), "NONE", ""))
        writer.writeframes((samples.astype(np.float32).clip(-1, 1) * 32767).astype("<i2").tobytes())
    details = {"sample_rate": sample_rate, "num_channels": 1, "length_frames": len(samples)}
    return _single(tag, audio=Summary.Audio(encoded_audio_string=file.getvalue(), content_type="audio/wav", **details))


def hparams(values: Mapping[str, Any], metrics: Mapping[str, Any], domains: Mapping[str, Sequence[Any]]) -> list[Any]:
    """The experiment, and the start and the end of its session."""
    plain = {name: x.item() if isinstance(x, Tensor | np.generic) else x for name, x in values.items()}
    for name, value in plain.items():
        if not isinstance(value, int | float | str | None):
            raise ValueError(f"the hyperparameter {name!r} must be a number, a string or a tensor, not {value!r}")
    for name, domain in domains.items():
        if name not in values or not all(isinstance(choice, type(values[name])) for choice in domain):
            raise TypeError(f"the domain of {name!r} must list values of that hyperparameter's type; got {domain!r}")
    experiment, start, end = summary.hparams(plain, metrics)
    plugin_data = experiment.value[0].metadata.plugin_data
    content = plugin_hparams_pb2.HParamsPluginData.FromString(plugin_data.content)
    for info in content.experiment.hparam_infos:
        if info.name in domains:
            info.domain_discrete.extend(domains[info.name])
    plugin_data.content = content.SerializeToString()
    return [experiment, start, end]
