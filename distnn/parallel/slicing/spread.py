"""A tensor of the serial model, of which each rank holds a part.

It has the serial shape. Elementwise ops, dropout, attention and changes of shape work on the parts. Any other op reads
the array, which gathers the parts and turns the object into an ordinary tensor. So a model's code gives the serial
answer whatever it does between a column and a row layer, and only its cost depends on that.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distnn.autograd.modes import mode, setting
from distnn.core.placement import Split
from distnn.core.random import default_generator
from distnn.core.size import Size, axis_of, broadcast
from distnn.core.tensor import Tensor
from distnn.parallel.collective_ops import gather_parts, share_replica, take_part
from distnn.parallel.slicing import regions
from distnn.parallel.splits import whole_shape

_STREAMS_A_SHARD = 1 << 32  # more than there are ranks, whose numbers are the ordinary streams


@contextlib.contextmanager
def own_masks(split: Split) -> Iterator[None]:
    """Inside, the ranks of the split draw different dropout masks."""
    common = default_generator.stream
    default_generator.stream += _STREAMS_A_SHARD * (split.group.rank() + 1)
    try:
        yield
    finally:
        default_generator.stream = common


def part_of(x: Tensor, split: Split) -> Tensor:
    """This rank's part of `x`, however that is held."""
    return x.part if isinstance(x, SpreadTensor) and x.division == split else take_part(whole(x), split)


def whole(x: Any) -> Any:
    """`x` itself, gathered if it was spread."""
    if isinstance(x, SpreadTensor):
        x.make_whole()
    return x


def _operand(x: Any, split: Split, from_end: int) -> Any:
    """What meets this rank's part when `x` is broadcast against a tensor that is split along the axis `from_end`."""
    if not isinstance(x, Tensor):
        return x
    dim = x.ndim + from_end
    if dim < 0 or x.shape[dim] == 1:
        return share_replica(x, split.group)
    return part_of(x, split._replace(dim=dim))


def _of_whole(name: str) -> Any:
    return property(lambda self: getattr(whole(self), name), lambda self, value: setattr(whole(self), name, value))


def _of_part(name: str) -> Any:
    return property(lambda self: getattr(self.part, name))


def _conversion(name: str) -> Any:
    return lambda self, *args, **kwargs: self.each_part(lambda x: getattr(x, name)(*args, **kwargs))


def _reshaping(name: str) -> Any:
    def method(self: "SpreadTensor", *args: Any, **kwargs: Any) -> Tensor:
        outline = getattr(self.outline(), name)(*args, **kwargs)
        division: Any = regions.reshaped(self.division, self.shape, outline.shape)
        if division is None or outline.dtype is not self.dtype:
            return getattr(whole(self), name)(*args, **kwargs)
        sizes = [-1 if dim == division.dim else size for dim, size in enumerate(outline.shape)]
        return self._derive(self.part.reshape(sizes), division, lambda x: x.reshape(outline.shape))

    return method


def _permuting(name: str) -> Any:
    def method(self: "SpreadTensor", *args: Any, **kwargs: Any) -> Tensor:
        def permute(x: Tensor) -> Tensor:
            return getattr(x, name)(*args, **kwargs)

        marked = self.part.new_empty([2 if dim == self.axis else 1 for dim in range(self.ndim)])
        return self._derive(permute(self.part), self.division._replace(dim=permute(marked).shape.index(2)), permute)

    return method


class SpreadTensor(Tensor):
    def __init__(self, part: Tensor, division: Split) -> None:
        self.part, self.division, self._device = part, division, part._device
        self._source: SpreadTensor | None = None  # of which this is another shape, or a piece
        self._derived: list[tuple[weakref.ref[SpreadTensor], Callable[[Tensor], Tensor], bool]] = []

    _array, _storage, _node = _of_whole("_array"), _of_whole("_storage"), _of_whole("_node")
    dtype, ndim, dim, requires_grad = map(_of_part, ("dtype", "ndim", "dim", "requires_grad"))
    is_floating_point, element_size = _of_part("is_floating_point"), _of_part("element_size")
    to, type_as, float, double, half, bfloat16 = map(_conversion, "to type_as float double half bfloat16".split())
    view, reshape, flatten, unflatten = map(_reshaping, ("view", "reshape", "flatten", "unflatten"))
    transpose, permute = _permuting("transpose"), _permuting("permute")
    _spread = property(lambda self: self)
    shape = property(lambda self: Size(whole_shape(self.part.shape, [self.division])))
    axis = property(lambda self: self.division.dim)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis_of(dim, self.ndim)]

    def numel(self) -> int:
        return math.prod(self.shape)

    def outline(self) -> Tensor:
        """A tensor of this shape and dtype that takes no memory, on which an op checks its arguments."""
        return self.part.new_zeros(()).expand(self.shape)

    def origin(self) -> "SpreadTensor":
        return self if self._source is None else self._source.origin()

    def own_part(self) -> Tensor:
        """The part, through which alone this tensor's gradient will flow: it stops being a view of its source."""
        if self._source is not None:
            self._source._derived = [entry for entry in self._source._derived if entry[0]() is not self]
            self._source = None
        return self.part

    def make_whole(self) -> None:
        """A collective. Tensors derived from one another become whole together, and so share memory as views do."""
        origin = self.origin()
        with setting(enabled=True):
            origin._become(gather_parts(origin.part, origin.division))

    def _become(self, tensor: Tensor) -> None:
        derived = self._derived
        self.__class__, self.__dict__ = Tensor, dict(tensor.__dict__)  # type: ignore[assignment]
        for reference, derive, records in derived:
            if (other := reference()) is not None:
                with setting(enabled=records):
                    result = derive(self)
                    other._become(self.view(self.shape) if result is self else result)

    def _derive(self, part: Tensor, division: Split, from_whole: Callable[[Tensor], Tensor]) -> Tensor:
        result = SpreadTensor(part, division)
        result._source = self
        self._derived.append((weakref.ref(result), from_whole, mode.enabled))
        return result

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._derive(
            self.part.contiguous(*args, **kwargs), self.division, lambda x: x.contiguous(*args, **kwargs)
        )

    def _pieces(self, cut: Callable[[Tensor], Sequence[Tensor]], dim: int) -> Any:
        dim, sizes = axis_of(dim, self.ndim), [piece.shape[dim] for piece in cut(self.outline())]
        starts = [sum(sizes[:number]) for number in range(len(sizes))]
        divisions: list[Any] = [self.division] * len(sizes)
        own_sizes = sizes
        if dim == self.axis:
            divisions = [regions.narrowed(self.division, start, start + size) for start, size in zip(starts, sizes)]
            if None in divisions:
                return cut(whole(self))
            own_sizes = [sum(map(len, division.ranges[division.group.rank()])) for division in divisions]
        return tuple(
            self._derive(part, division, lambda x, start=start, size=size: x.narrow(dim, start, size))  # type: ignore[misc]
            for part, division, start, size in zip(self.part.split(own_sizes, dim), divisions, starts, sizes)
        )

    def split(self, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None) -> Any:
        return self._pieces(lambda x: x.split(split_size_or_sections, dim, split_size=split_size), dim)

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        return self._pieces(lambda x: x.chunk(chunks, dim), dim)

    def unbind(self, dim: int = 0) -> Any:
        dim = axis_of(dim, self.ndim)
        if dim == self.axis:
            return whole(self).unbind(dim)
        division = self.division._replace(dim=self.axis - (dim < self.axis))
        return tuple(
            self._derive(part, division, lambda x, number=number: x.select(dim, number))  # type: ignore[misc]
            for number, part in enumerate(self.part.unbind(dim))
        )

    def _has_views(self) -> bool:
        return self._source is not None or bool(self._derived)

    def each_part(self, function: Callable[[Tensor], Tensor], in_place: bool = False) -> Tensor:
        """For a function that treats each element by itself."""
        if in_place and self._has_views():
            return function(whole(self))
        part, division = self.part, self.division
        with own_masks(division):
            result = function(part)
        return self if result is part else SpreadTensor(result, division)

    def elementwise(self, op: Any, operands: Sequence[Any], into: Tensor | None) -> Tensor:
        is_plain = all(isinstance(x, Tensor) or type(x) in (int, float, bool) for x in operands)
        if not is_plain or (into is not None and (into is not self or self._has_views())):
            return op.apply(list(map(whole, operands)), whole(into))
        rank = len(broadcast([tuple(x.shape) for x in operands if isinstance(x, Tensor)]))
        # Gathering an operand may make this tensor whole too, so nothing of it is read afterwards.
        part, division, from_end = self.part, self.division, self.axis - self.ndim
        parts = [part if x is self else _operand(x, division, from_end) for x in operands]
        if into is not None:
            op.apply(parts, part)
            return self
        return SpreadTensor(op.apply(parts), division._replace(dim=rank + from_end))

    def by_heads(self, attend: Callable[..., Tensor], key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Attention for these queries (*, heads, length, depth). It stays spread if no rank needs another's heads."""

        def serves_own_heads(x: Tensor) -> bool:
            if not isinstance(x, SpreadTensor) or x.ndim != self.ndim:
                return False
            ranges = regions.scaled(x.division.ranges, self.shape[-3] // x.shape[-3])
            return x.division._replace(ranges=ranges) == self.division

        fits = self.axis == self.ndim - 3 and serves_own_heads(key) and serves_own_heads(value)
        if not fits or (mask is not None and mask.ndim >= 3 and mask.shape[-3] not in (1, self.shape[-3])):
            return attend(*map(whole, (self, key, value, mask)))
        division, parts = self.division, (self.part, key.part, value.part)
        with own_masks(division):
            return SpreadTensor(attend(*parts, _operand(mask, division, -3)), division)
