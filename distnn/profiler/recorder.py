"""Records events through `sys.setprofile`, so that ops carry no check for the profiler."""

import inspect
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from distnn.core.tensor import Storage, Tensor
from distnn.distributed import ProcessGroup, Work
from distnn.profiler.catalogue import Catalogue
from distnn.profiler.events import Event

_submit = ProcessGroup.submit
# The argument whose last size is summed over.
_PRODUCTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1}


def _tensors(values: Any) -> list[Tensor]:
    """Those among the values, or in a list or a tuple among them. Nothing of the user's is called or copied."""
    flat = [part for value in values for part in (value if isinstance(value, tuple | list) else (value,))]
    return [value for value in flat if isinstance(value, Tensor)]


def _in_memory(tensors: list[Tensor]) -> list[Tensor]:
    """Without those that are spread over ranks: asking for their storage would gather them."""
    return [tensor for tensor in tensors if "_storage" in vars(tensor)]


def _arguments(frame: FrameType) -> list[Any]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    given = [values[name] for name in names if name in values]
    return [*given, *values.get(rest or "", ()), *values.get(keywords or "", {}).values()]


def _flops(name: str, shapes: list[list[int]], result: Tensor) -> int:
    """Of a matrix product or a convolution; a multiply-add is two."""
    if name in _PRODUCTS:
        return 2 * result.numel() * shapes[_PRODUCTS[name]][-1]
    if name.startswith("conv_transpose"):
        return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if name in ("conv1d", "conv2d", "conv3d"):
        return 2 * result.numel() * math.prod(shapes[1][1:])
    return 0


def _user_stack(frame: FrameType | None) -> list[str]:
    lines = []
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith("distnn."):
            lines.append(f"{frame.f_code.co_filename}({frame.f_lineno}): {frame.f_code.co_name}")
        frame = frame.f_back
    return lines


class Recorder:
    """Watches the thread that made it, and the collectives that this thread hands to communication threads."""

    def __init__(self, *, shapes: bool, memory: bool, flops: bool, stacks: bool, modules: bool) -> None:
        self.events: list[Event] = []
        self.thread = threading.get_native_id()
        self._reads_inputs, self._memory, self._flops, self._stacks = shapes or memory or flops, memory, flops, stacks
        self._catalogue = Catalogue(modules)
        self._running: list[Event] = []
        self._by_frame: dict[int, Event] = {}
        self._storages: weakref.WeakSet[Storage] = weakref.WeakSet()  # those that are not new
        self._epoch = time.time_ns() - time.perf_counter_ns()  # so that the traces of several hosts line up

    def start(self) -> None:
        catalogue, by_frame = self._catalogue, self._by_frame

        def watch(frame: FrameType, kind: str, result: Any) -> None:
            if kind == "call":
                try:
                    labeller = catalogue[id(frame.f_code)]
                except KeyError:
                    labeller = catalogue.learn(frame)
                if labeller and (label := labeller(frame)):
                    self._enter(frame, *label)
            elif kind == "return" and id(frame) in by_frame:
                self._leave(by_frame.pop(id(frame)), result)

        ProcessGroup.submit = lambda group, action: self._submit(group, action)  # type: ignore[assignment, method-assign]
        self._former = sys.getprofile()
        sys.setprofile(watch)

    def stop(self) -> list[Event]:
        if self._former is None or callable(self._former):
            sys.setprofile(self._former)
        else:  # cProfile's, which only it can install
            self._former.enable()
        ProcessGroup.submit = _submit  # type: ignore[method-assign]
        while self._running:
            self.close(self._running[-1])
        return sorted(self.events, key=lambda event: event.start_ns)

    def _now(self) -> int:
        return self._epoch + time.perf_counter_ns()

    def open(self, name: str, category: str) -> Event:
        event = Event(name, category, self.thread, self._running[-1] if self._running else None)
        self._running.append(event)
        event.start_ns = self._now()
        return event

    def close(self, event: Event) -> None:
        """Ranges need not nest: any that are still open inside it become its parent's."""
        if event in self._running:
            event.end_ns = self._now()
            place = self._running.index(event)
            del self._running[place]
            if place < len(self._running):
                self._running[place].cpu_parent = event.cpu_parent
            if event.cpu_parent:
                event.cpu_parent.cpu_children.append(event)
            self.events.append(event)

    def _enter(self, frame: FrameType, name: str, category: str) -> None:
        if self._running and self._running[-1].name == name and category in ("op", "data", "optimizer"):
            return  # one call, passing through a wrapper
        event = self._by_frame[id(frame)] = self.open(name, category)
        if self._reads_inputs:
            tensors = _tensors(_arguments(frame))
            event.input_shapes = [list(tensor.shape) for tensor in tensors]
            self._storages.update(tensor._storage for tensor in _in_memory(tensors))
        if self._stacks:
            event.stack = _user_stack(frame)
        event.start_ns = self._now()

    def _leave(self, event: Event, result: Any) -> None:
        self.close(event)
        for tensor in _in_memory(_tensors([result])) if self._memory else ():
            if tensor._storage not in self._storages:
                self._storages.add(tensor._storage)
                event.self_cpu_memory_usage += tensor._array.nbytes
        if self._flops and isinstance(result, Tensor) and not any(inner.flops for inner in event.walk()):
            event.flops = _flops(event.name, event.input_shapes, result) if len(event.input_shapes) > 1 else 0

    def _submit(self, group: ProcessGroup, action: Callable[[], Any]) -> Work:
        if threading.get_native_id() != self.thread or not self._running:
            return _submit(group, action)
        request = self._running[-1]

        def timed() -> Any:
            event = Event(f"{request.name} (async)", "collective", threading.get_native_id(), None, is_async=True)
            event.input_shapes, event.start_ns = request.input_shapes, self._now()
            try:
                return action()
            finally:
                event.end_ns = self._now()
                self.events.append(event)

        return _submit(group, timed)
