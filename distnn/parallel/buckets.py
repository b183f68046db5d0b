"""Flat buffers that gradients are computed into and averaged in."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from distnn import distributed as dist
from distnn.core import dtypes
from distnn.core.tensor import Tensor, wrap

_ALIGNMENT = 16  # elements
HINT = "averaging gradients; every rank must run the same number of backward passes, or use `model.join()`"


class Slot:
    """One parameter's stretch of a bucket. Its memory is lent out as the gradient, to one holder at a time."""

    def __init__(self, parameter: Tensor, start: int, flat: Tensor) -> None:
        self.span, self._shape, self._kernels = (
            slice(start, start + parameter.numel()),
            parameter.shape,
            parameter._device.kernels,
        )
        self._memory = flat._array[self.span].reshape(self._shape)
        self._loan: Any = lambda: None
        self._lent = self._loan

    def is_free(self) -> bool:
        return self._loan() is None

    def lend(self) -> Any:
        """An array over the slot. The slot is free again when that array and all its views are gone."""
        array, self._loan = self._kernels.watched_alias(self._memory)
        self._lent = weakref.ref(array)
        return array

    def holds(self, grad: Tensor | None) -> bool:
        return grad is not None and grad._array is self._lent()


class Bucket:
    """The gradients of some parameters of one dtype, followed by a flag for each that says whether it exists."""

    def __init__(self, parameters: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        self.parameters, self._group = parameters, group
        starts = [0]
        for parameter in parameters:
            starts.append(starts[-1] + parameter.numel() + -parameter.numel() % _ALIGNMENT)
        self._flat = dist.shared_zeros(starts[-1] + len(parameters), parameters[0].dtype, group)
        self.slots = [Slot(parameter, start, self._flat) for parameter, start in zip(parameters, starts)]
        self._in_flight: tuple[Tensor, Tensor, Any] | None = None

    @property
    def is_started(self) -> bool:
        return self._in_flight is not None

    def trained(self) -> list[tuple[Tensor, Slot]]:
        return [(parameter, slot) for parameter, slot in zip(self.parameters, self.slots) if parameter.requires_grad]

    def start(self, wire_dtype: dtypes.dtype | None, overlaps: bool, contributes: bool = True) -> None:
        """Begin averaging. A rank that does not contribute sends zeros, and leaves its own gradients alone."""
        pairs = list(zip(self.slots, (parameter._grad if contributes else None for parameter in self.parameters)))
        # A gradient that the user kept from an earlier step must not change, so its bucket takes a detour.
        in_place = all(slot.holds(grad) or slot.is_free() for slot, grad in pairs)
        flat = self._flat if in_place else self._flat.new_zeros(len(self._flat))
        kernels, array = flat._device.kernels, flat._array
        for slot, grad in pairs:
            if grad is None:
                kernels.copy_into(array[slot.span], 0)
            elif not (in_place and slot.holds(grad)):
                kernels.copy_into(array[slot.span].reshape(grad._array.shape), grad._array)
        array[-len(pairs) :] = [grad is not None for _, grad in pairs]
        wire = flat if wire_dtype is None or wire_dtype.itemsize >= flat.element_size() else flat.to(wire_dtype)
        with dist.hint(HINT):
            self._in_flight = flat, wire, dist.all_reduce(wire, dist.ReduceOp.AVG, self._group, async_op=overlaps)

    def finish(self, delivers: bool = True, scale: float = 1) -> None:
        """Wait for the averages, and make them the gradients. One that no rank has stays None."""
        assert self._in_flight is not None
        (flat, wire, work), self._in_flight = self._in_flight, None
        if work is not None:
            work.wait()
        if not delivers:
            return
        if wire is not flat:
            flat.copy_(wire)
        if scale != 1:
            flat.mul_(scale)
        in_place, flags = flat is self._flat, flat._array[-len(self.slots) :].tolist()
        for parameter, slot, exists in zip(self.parameters, self.slots, flags):
            grad = parameter._grad
            if grad is not None:
                if not (in_place and slot.holds(grad)):
                    grad._device.kernels.copy_into(grad._array, flat._array[slot.span].reshape(grad._array.shape))
                grad._storage.version += 1
            elif exists:
                array = slot.lend() if in_place else flat._array[slot.span].reshape(parameter._array.shape)
                parameter._grad = wrap(array, parameter._device)


def fill_buckets(parameters: Iterable[Tensor], most_bytes: float) -> list[list[Tensor]]:
    """Parameters by dtype, last first: roughly the order in which backward finishes them."""
    full: list[list[Tensor]] = []
    filling: dict[dtypes.dtype, tuple[list[Tensor], int]] = {}
    for parameter in reversed(list(parameters)):
        members, size = filling.pop(parameter.dtype, ([], 0))
        members.append(parameter)
        size += parameter.numel() * parameter.element_size()
        if size >= most_bytes:
            full.append(members)
        else:
            filling[parameter.dtype] = members, size
    return full + [members for members, _ in filling.values()]
