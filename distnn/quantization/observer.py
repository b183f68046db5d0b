"""Modules that watch the tensors passing through them, and then propose a scale and a zero point."""

import functools
import math
import warnings
from typing import Any

import numpy as np

from distnn.core import dtypes
from distnn.core.dtypes import quint8
from distnn.core.tensor import Tensor
from distnn.nn.modules.module import Module
from distnn.ops.creation import tensor, zeros
from distnn.ops.quantized import qscheme as Scheme

_EPS = dtypes.finfo(dtypes.float32).eps
_PER_CHANNEL = (Scheme.per_channel_affine, Scheme.per_channel_symmetric)
_SYMMETRIC = (Scheme.per_tensor_symmetric, Scheme.per_channel_symmetric)
_CANDIDATE_EDGES = 512


class _Factory(functools.partial[Any]):
    def with_args(self, **kwargs: Any) -> "_Factory":
        return _Factory(self, **kwargs)


class ObserverBase(Module):
    """Subclasses define `forward`, which returns its input, and `calculate_qparams`."""

    def __init__(self, dtype: Any = quint8, is_dynamic: bool = False) -> None:
        super().__init__()
        self.dtype, self.is_dynamic = dtype, is_dynamic

    @classmethod
    def with_args(cls, **kwargs: Any) -> _Factory:
        """A maker of such observers, for a QConfig."""
        return _Factory(cls, **kwargs)


class PlaceholderObserver(ObserverBase):
    """Watches nothing. With `is_dynamic`, a layer chooses the scale of each input as it runs."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class MinMaxObserver(ObserverBase):
    """Covers the smallest and the largest value seen. `reduce_range` uses seven bits of the eight."""

    _is_per_channel = False
    min_val: Tensor
    max_val: Tensor

    def __init__(
        self,
        dtype: Any = quint8,
        qscheme: Scheme = Scheme.per_tensor_affine,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float = _EPS,
    ) -> None:
        super().__init__(dtype)
        if not isinstance(dtype, dtypes.quantized_dtype) or (qscheme in _PER_CHANNEL) != self._is_per_channel:
            raise NotImplementedError(f"{type(self).__name__} does not support {dtype} with {qscheme}")
        limits = dtypes.iinfo(dtype.codes)
        self.qscheme, self.reduce_range = qscheme, reduce_range
        self.has_customized_qrange = quant_min is not None and quant_max is not None
        low, high = (limits.min, limits.max) if quant_min is None or quant_max is None else (quant_min, quant_max)
        if not limits.min <= low <= 0 <= high <= limits.max or low == high:
            raise AssertionError(f"{quant_min=} to {quant_max=} must be a range of {dtype} that includes 0")
        self.quant_min, self.quant_max = (low // 2, high // 2) if reduce_range else (low, high)
        self.register_buffer("eps", tensor([eps], dtype=dtypes.float32))
        self.reset_min_max_vals()

    def reset_min_max_vals(self) -> None:
        for name, start in (("min_val", math.inf), ("max_val", -math.inf)):
            self.register_buffer(name, tensor([] if self._is_per_channel else start, dtype=dtypes.float32))

    def _has_seen_data(self) -> bool:
        return bool(self.min_val.numel()) and bool((self.min_val <= self.max_val).all())

    def _extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.amin(), x.amax()

    def _merged(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self.min_val.minimum(low), self.max_val.maximum(high)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel():
            self._observe(x.clone().detach() if x._private else x.detach())  # detaching would change x's layout
        return x

    def _observe(self, x: Tensor) -> None:
        low, high = (part.float().cpu() for part in self._extremes(x))
        if not (high - low).isfinite().all():
            raise RuntimeError(f"cannot choose a scale for values from {low.min().item()} to {high.max().item()}")
        self.min_val, self.max_val = self._merged(low, high) if self._has_seen_data() else (low, high)

    def _range(self) -> tuple[Tensor, Tensor]:
        return self.min_val.clamp(max=0), self.max_val.clamp(min=0)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Vectors of scales and of zero points"""
        if not self._has_seen_data():
            warnings.warn("must run observer before calling calculate_qparams: using a scale of 1", stacklevel=2)
            return tensor([1.0]), tensor([0])
        low, high = (part.reshape(-1) for part in self._range())
        steps = self.quant_max - self.quant_min
        if self.qscheme in _SYMMETRIC:
            scale = (high.maximum(-low) / (steps / 2)).maximum(self.eps)
            middle = (self.quant_min + self.quant_max) // 2 if self.has_customized_qrange else 128
            return scale, zeros(len(scale), dtype=dtypes.int64) + (middle if self.dtype is quint8 else 0)
        scale = ((high - low) / steps).maximum(self.eps)
        return scale, (self.quant_min - (low / scale).round()).clamp(self.quant_min, self.quant_max).long()

    def extra_repr(self) -> str:
        return f"min_val={self.min_val}, max_val={self.max_val}"


class PerChannelMinMaxObserver(MinMaxObserver):
    """A range for each index of `ch_axis`."""

    _is_per_channel = True

    def __init__(
        self,
        ch_axis: int = 0,
        dtype: Any = quint8,
        qscheme: Scheme = Scheme.per_channel_affine,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype, qscheme, *args, **kwargs)
        self.ch_axis = ch_axis

    def _extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.movedim(self.ch_axis, 0).reshape(x.size(self.ch_axis), -1)
        return rows.amin(1), rows.amax(1)

    def _load_tensor(self, name: str, source: Any, assign: bool) -> str | None:
        if name != "eps" and isinstance(source, Tensor):  # the number of channels comes with the data
            setattr(self, name, zeros(source.shape, dtype=dtypes.float32))
        return super()._load_tensor(name, source, assign)


class MovingAverageMinMaxObserver(MinMaxObserver):
    """Each tensor moves the range `averaging_constant` of the way to its own."""

    def __init__(self, averaging_constant: float = 0.01, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.averaging_constant = averaging_constant

    def _merged(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        share = self.averaging_constant
        return self.min_val + share * (low - self.min_val), self.max_val + share * (high - self.max_val)


class MovingAveragePerChannelMinMaxObserver(MovingAverageMinMaxObserver, PerChannelMinMaxObserver):
    pass


class HistogramObserver(MinMaxObserver):
    """Picks the range with the least squared error, and so gives up rare outliers for a finer scale."""

    histogram: Tensor

    def __init__(self, bins: int = 2048, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bins = bins
        self.register_buffer("histogram", zeros(bins, dtype=dtypes.float64))

    def _edges(self) -> np.ndarray:
        low, high = (part.item() for part in super()._range())
        return np.linspace(low, max(high, low + _EPS), self.bins + 1)

    def _counts_below_edges(self) -> np.ndarray:
        return np.append(0, self.histogram.double().cpu().numpy().cumsum())

    def _observe(self, x: Tensor) -> None:
        old_edges = self._edges() if self._has_seen_data() else None
        super()._observe(x)
        edges = self._edges()
        values = x.float().cpu().numpy().ravel("K")
        places = ((values - float(edges[0])) * float(1 / (edges[1] - edges[0]))).astype(np.int32)
        counts = np.bincount(places.clip(0, self.bins - 1), minlength=self.bins).astype(np.float64)
        if old_edges is not None:
            counts += np.diff(np.interp(edges, old_edges, self._counts_below_edges()))
        self.histogram = tensor(counts)

    def _range(self) -> tuple[Tensor, Tensor]:
        edges, below = self._edges(), self._counts_below_edges()
        counts, centres = np.diff(below), (edges[:-1] + edges[1:]) / 2
        picks = np.linspace(0, self.bins, min(self.bins, _CANDIDATE_EDGES) + 1).astype(int)
        lows, highs = edges[picks].clip(None, 0), edges[picks].clip(0)
        lost_below = ((lows[:, None] - centres).clip(0) ** 2 * counts).sum(1)
        lost_above = ((centres - highs[:, None]).clip(0) ** 2 * counts).sum(1)
        spans = 2 * np.maximum(highs, -lows[:, None]) if self.qscheme in _SYMMETRIC else highs - lows[:, None]
        # Rounding to steps of size s has a mean squared error of s * s / 12.
        rounding = below[-1] * (spans / (self.quant_max - self.quant_min)) ** 2 / 12
        low, high = np.unravel_index((lost_below[:, None] + lost_above + rounding).argmin(), spans.shape)
        return tensor(float(lows[low]), dtype=dtypes.float32), tensor(float(highs[high]), dtype=dtypes.float32)
