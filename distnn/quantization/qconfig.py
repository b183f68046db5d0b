"""Which observers choose the scales of a layer's activations and of its weight."""

from collections import namedtuple
from typing import Any, Self

from distnn.backends.quantized import supported_engines
from distnn.core.dtypes import qint8
from distnn.nn.modules.module import Module
from distnn.ops.quantized import qscheme
from distnn.quantization.observer import (
    HistogramObserver,
    MinMaxObserver,
    PerChannelMinMaxObserver,
    PlaceholderObserver,
)


class QConfig(namedtuple("QConfig", "activation weight")):
    """Each is an observer's class, or the result of its `with_args`."""

    __slots__ = ()

    def __new__(cls, activation: Any, weight: Any) -> Self:
        if isinstance(activation, Module) or isinstance(weight, Module):
            raise ValueError("QConfig takes observer classes, not instances; give arguments with Observer.with_args()")
        return super().__new__(cls, activation, weight)


default_observer = MinMaxObserver.with_args(quant_min=0, quant_max=127)
default_histogram_observer = HistogramObserver.with_args(quant_min=0, quant_max=127)
default_weight_observer = MinMaxObserver.with_args(dtype=qint8, qscheme=qscheme.per_tensor_symmetric)
default_per_channel_weight_observer = PerChannelMinMaxObserver.with_args(
    dtype=qint8, qscheme=qscheme.per_channel_symmetric
)

default_qconfig = QConfig(default_observer, default_weight_observer)
default_per_channel_qconfig = QConfig(default_observer, default_per_channel_weight_observer)
default_dynamic_qconfig = QConfig(PlaceholderObserver.with_args(is_dynamic=True), default_weight_observer)
per_channel_dynamic_qconfig = default_dynamic_qconfig._replace(weight=default_per_channel_weight_observer)


def get_default_qconfig(backend: str = "x86", version: int = 0) -> QConfig:
    """The observers that PyTorch uses for an engine. "onednn" has the finest scales."""
    if backend not in supported_engines or version != 0:
        raise AssertionError(f"expected one of {supported_engines} and version 0, but got {backend!r} and {version}")
    activation = HistogramObserver.with_args(reduce_range=backend in ("x86", "fbgemm"))
    return QConfig(activation, default_weight_observer if backend == "qnnpack" else default_per_channel_weight_observer)
