"""Which Python frames are events, and under what names."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from distnn import distributed, linalg, optim
from distnn.autograd import engine
from distnn.autograd.function import Function
from distnn.autograd.graph import Node, Port
from distnn.core.binding import BOUND
from distnn.distributed import collectives, objects, point_to_point
from distnn.nn import Module, functional
from distnn.ops import namespace
from distnn.ops.declaration import with_out

Label = tuple[str, str]  # a name and a category
Labeller = Callable[[FrameType], Label | None]

_OUT_WRAPPER = with_out(len).__code__
_COMMUNICATING = {module.__name__ for module in (collectives, objects, point_to_point)}
_NO_OPS = ("backward", "register_", "requires_grad_", "is_")  # how their names start


def _public_functions() -> Iterator[tuple[Any, Label]]:
    algebra = {name: x for name, x in vars(linalg).items() if getattr(x, "__module__", "") == linalg.__name__}
    for members in (vars(namespace), vars(functional), BOUND, algebra):
        for name, member in members.items():
            is_special = name.startswith("__")
            if not name.startswith(_NO_OPS) and (is_special or not name.startswith("_")):
                yield member, (name.strip("_") if is_special else name, "op")
    for name, member in vars(distributed).items():
        if getattr(member, "__module__", "") in _COMMUNICATING:
            yield member, (name, "collective")


def _by_closure(labels: dict[tuple[int, ...], Label], frame: FrameType) -> Label | None:
    """Functions from one factory share their code, and differ in what they close over."""
    return labels.get(tuple([id(frame.f_locals[name]) for name in frame.f_code.co_freevars]))


def _node_classes(base: type[Node]) -> Iterator[Any]:
    yield base
    for kind in base.__subclasses__():
        yield from _node_classes(kind)


def _of_optimizer(method: str, optimizer: Any) -> Label:
    return f"Optimizer.{method}#{type(optimizer).__name__}.{method}", "optimizer"


class Catalogue(dict[int, Labeller | None]):
    """By the id of a code object, since hashing one is slow. None for code that is no event."""

    def __init__(self, with_modules: bool) -> None:
        self._seen: list[CodeType] = []  # keeps the ids from being reused
        by_code: dict[int, dict[tuple[int, ...], Label]] = {}
        for member, label in _public_functions():
            if isinstance(member, FunctionType) and member.__module__.startswith("distnn."):
                # Layers and other ops call the bare function.
                function = member.__wrapped__ if member.__code__ is _OUT_WRAPPER else member  # type: ignore[attr-defined]
                labels = by_code.setdefault(id(function.__code__), {})
                cells = tuple(id(cell.cell_contents) for cell in function.__closure__ or ())
                if cells not in labels or label[0] == function.__name__:  # rather than an alias
                    labels[cells] = label
        self.update({key: functools.partial(_by_closure, labels) for key, labels in by_code.items()})

        for kind in _node_classes(Node):
            if kind is not Port:
                self._add(kind.run, lambda frame: (frame.f_locals["self"].name(), "backward"))
        self._add(engine.run_backward, lambda _: ("backward", "backward"))
        self._add(Function.apply, lambda frame: (frame.f_locals["cls"].__name__, "op"))
        self._add(optim.SGD.step, lambda frame: _of_optimizer("step", frame.f_locals["args"][0]))  # all share it
        self._add(optim.Optimizer.zero_grad, lambda frame: _of_optimizer("zero_grad", frame.f_locals["self"]))
        self._add(distributed.Work.wait, lambda _: ("wait", "collective"))
        if with_modules:
            self._add(Module.__call__, lambda frame: (f"nn.Module: {type(frame.f_locals['self']).__name__}", "module"))

    def _add(self, function: Any, labeller: Labeller) -> None:
        self[id(function.__code__)] = labeller

    def learn(self, frame: FrameType) -> Labeller | None:
        """For code that is not listed yet."""
        code = frame.f_code
        iterates = code.co_name == "__next__" or code.co_flags & inspect.CO_GENERATOR
        loads = iterates and str(frame.f_globals.get("__name__")).startswith("distnn.utils.data.")
        self._seen.append(code)
        labeller = self[id(code)] = (lambda _: ("DataLoader", "data")) if loads else None
        return labeller
