"""Reads pickles as data.

`pickle.Unpickler` with a list of allowed names is not enough: a pickle could still set attributes on those classes and
functions, and make it allocate whatever size it declares. So `pickletools` parses, and this small machine builds.
"""

import _compat_pickle
import contextlib
import io
import pickletools
from collections.abc import Callable, Iterator
from typing import Any

from distnn.serialization import plain_values
from distnn.serialization.admission import admitted_by_name
from distnn.serialization.errors import UnreadableFileError, require
from distnn.serialization.plain_values import checked_keys

_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT NONE UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8
    BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8""".split()
)
_PUTS, _GETS = frozenset(["PUT", "BINPUT", "LONG_BINPUT"]), frozenset(["GET", "BINGET", "LONG_BINGET"])
_COPYING_ALLOWANCE = 32  # items that calls may be given, for each byte of the pickle
_SIZED = (str, bytes, bytearray, list, tuple, dict)


class Unpickler:
    """Subclasses add to `classes`, which can only be named, and to `constructors` and `functions`, which can run."""

    def __init__(self, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.classes: dict[str, Any] = dict(plain_values.CLASSES)
        self.constructors = dict(plain_values.CONSTRUCTORS)
        self.functions = dict(plain_values.FUNCTIONS)
        self._encoding, self._errors = encoding, errors
        self.admitted = admitted_by_name()

    def persistent_load(self, identity: Any) -> Any:
        raise UnreadableFileError("it refers to data outside itself")

    def is_admitted(self, value: Any) -> bool:
        return any(value is other for other in self.admitted.values())

    def load(self, stream: io.BytesIO) -> Any:
        """The next pickle. A stream in memory, unlike a file, allocates no more for a read than it holds."""
        self._names = self.admitted | self.classes | self.functions
        trusted = (*self.admitted.values(), *self.functions.values())
        self._callables = {id(function): function for function in trusted}
        self._callables |= {id(kind): constructor for kind, constructor in self.constructors.items()}
        self._allowance = _COPYING_ALLOWANCE * len(stream.getvalue())
        self._unfinished: dict[int, Any] = {}  # objects that calls made, and that may still be given a state
        self._operations: Iterator[Any] = pickletools.genops(stream)
        self._marks: list[int] = []
        self._memo: dict[Any, Any] = {}
        self._stack: list[Any] = []
        stack, memo = self._stack, self._memo
        for opcode, argument, _ in self._operations:
            name = opcode.name
            if name in _LITERALS:
                stack.append(argument)
            elif name in _PUTS:
                memo[argument] = stack[-1]
            elif name in _GETS:
                stack.append(memo[argument])
            elif name in _PRODUCERS:
                stack.append(_PRODUCERS[name](self, argument))
            elif name in _ACTIONS:
                _ACTIONS[name](self)
            else:
                raise UnreadableFileError(f"it uses the pickle instruction {name}, which is not admitted")
        require(len(stack) == 1, "its pickle does not hold exactly one object")
        return stack.pop()

    def _pop(self, count: int) -> list[Any]:
        stack = self._stack
        require(0 <= count <= len(stack), "its pickle uses values that it has not given")
        start = len(stack) - count
        items = stack[start:]
        del stack[start:]
        return items

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())

    def _old_string(self, text: str) -> str | bytes:
        """Python 2 had one type for bytes and text."""
        data = text.encode("latin1")
        return data if self._encoding == "bytes" else data.decode(self._encoding, self._errors)

    def _find(self, module: str, name: str) -> Any:
        require(type(module) is type(name) is str, "its pickle names a class by something other than text")
        dotted = _modern_name(module, name)
        if dotted in self._names:
            return self._names[dotted]
        named = [dotted]
        with contextlib.suppress(ValueError):  # the rest may be damaged
            for opcode, argument, _ in self._operations:
                if opcode.name == "GLOBAL":
                    named.append(_modern_name(*argument.split(" ", 1)))
        raise UnreadableFileError(_refusal([name for name in dict.fromkeys(named) if name not in self._names]))

    def _charge(self, arguments: Any) -> None:
        """A pickle can pass one large value to any number of calls that copy it."""
        for argument in arguments:
            if isinstance(argument, _SIZED):
                self._allowance -= len(argument)
        require(self._allowance >= 0, "it asks for far more data than it holds")

    def _call(self, function: Any, arguments: Any) -> Any:
        if id(function) not in self._callables:
            name = function.__name__ if isinstance(function, type) else f"a {type(function).__name__}"
            raise UnreadableFileError(f"it calls {name}, which is not admitted")
        require(type(arguments) is tuple, "its pickle gives a call no tuple of arguments")
        self._charge(arguments)
        made = self._callables[id(function)](*arguments)
        self._unfinished[id(made)] = made
        return made

    def _new(self, kind: Any, arguments: Any, keywords: Any = None) -> Any:
        if id(kind) in self._callables and (kind in self.constructors or not self.is_admitted(kind)):
            return self._call(kind, arguments)
        require(self.is_admitted(kind), "it makes an object of a class that is not admitted")
        made = kind.__new__(kind, *plain_values.few(arguments), **keywords or {})
        self._unfinished[id(made)] = made
        return made

    def _build(self) -> None:
        state, target = self._stack.pop(), self._stack[-1]
        complaint = f"it changes the attributes of a {type(target).__name__}, which is not admitted"
        require(self._unfinished.pop(id(target), None) is target, complaint)
        self._charge(state if type(state) is tuple else (state,))
        for kind, setter in plain_values.STATE_SETTERS.items():
            if isinstance(target, kind) and not (kind in type(target).__mro__[1:] and self.is_admitted(type(target))):
                return setter(target, state)
        require(self.is_admitted(type(target)), complaint)
        if hasattr(target, "__setstate__"):
            return target.__setstate__(state)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(target).update(attributes)
        for name, value in slots.items():
            setattr(target, name, value)

    def _container(self, kind: type) -> Any:
        target = self._stack[-1]
        if not (isinstance(target, kind) or self.is_admitted(type(target))):
            raise UnreadableFileError(f"it puts items into a {type(target).__name__}, which is no {kind.__name__}")
        return target

    def _extend(self, items: list[Any]) -> None:
        self._container(list).extend(items)

    def _set_items(self, items: list[Any]) -> None:
        target = self._container(dict)
        for key, value in _pairs(items):
            target[key] = value

    def _add_items(self, items: list[Any]) -> None:
        self._container(set).update(checked_keys(items))


def _pairs(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(checked_keys(items[::2]), items[1::2], strict=True)


def _modern_name(module: str, name: str = "") -> str:
    """Protocol 2 uses Python 2's names."""
    module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
    return f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}"


def _refusal(names: list[str]) -> str:
    text = f"it needs {', '.join(name[:200] for name in names[:50])}. "
    if any(name.startswith("torch.") for name in names):
        text += "Of PyTorch's objects only dense tensors of distnn's dtypes load; for a model, save its state_dict(). "
    return text + (
        "Loading runs no code that you have not admitted, whatever weights_only says. If you trust the file, admit "
        "classes and functions with `with distnn.serialization.safe_globals([...]):`."
    )


# Instructions whose result goes on the stack, and those that have none.
_PRODUCERS: dict[str, Callable[[Unpickler, Any], Any]] = {
    "NEWTRUE": lambda self, _: True,
    "NEWFALSE": lambda self, _: False,
    "STRING": Unpickler._old_string,
    "BINSTRING": Unpickler._old_string,
    "SHORT_BINSTRING": Unpickler._old_string,
    "EMPTY_TUPLE": lambda self, _: (),
    "EMPTY_LIST": lambda self, _: [],
    "EMPTY_DICT": lambda self, _: {},
    "EMPTY_SET": lambda self, _: set(),
    "TUPLE1": lambda self, _: (self._stack.pop(),),
    "TUPLE2": lambda self, _: tuple(self._pop(2)),
    "TUPLE3": lambda self, _: tuple(self._pop(3)),
    "TUPLE": lambda self, _: tuple(self._pop_marked()),
    "LIST": lambda self, _: self._pop_marked(),
    "DICT": lambda self, _: dict(_pairs(self._pop_marked())),
    "FROZENSET": lambda self, _: frozenset(checked_keys(self._pop_marked())),
    "GLOBAL": lambda self, text: self._find(*text.split(" ", 1)),
    "STACK_GLOBAL": lambda self, _: self._find(*self._pop(2)),
    "REDUCE": lambda self, _: self._call(*self._pop(2)),
    "NEWOBJ": lambda self, _: self._new(*self._pop(2)),
    "NEWOBJ_EX": lambda self, _: self._new(*self._pop(3)),
    "BINPERSID": lambda self, _: self.persistent_load(self._stack.pop()),
}
_ACTIONS: dict[str, Callable[[Unpickler], Any]] = {
    "PROTO": lambda self: None,
    "FRAME": lambda self: None,
    "STOP": lambda self: None,
    "MARK": lambda self: self._marks.append(len(self._stack)),
    "POP": lambda self: self._stack.pop(),
    "POP_MARK": Unpickler._pop_marked,
    "MEMOIZE": lambda self: self._memo.setdefault(len(self._memo), self._stack[-1]),
    "APPEND": lambda self: self._extend(self._pop(1)),
    "APPENDS": lambda self: self._extend(self._pop_marked()),
    "SETITEM": lambda self: self._set_items(self._pop(2)),
    "SETITEMS": lambda self: self._set_items(self._pop_marked()),
    "ADDITEMS": lambda self: self._add_items(self._pop_marked()),
    "BUILD": Unpickler._build,
}
