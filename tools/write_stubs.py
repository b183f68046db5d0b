"""Write the stubs that tell editors and type checkers about the ops, which are bound at import."""

import inspect
import sys
from pathlib import Path

import distnn
from distnn.core.binding import BOUND
from distnn.ops import namespace

PACKAGE = Path(distnn.__file__).parent
HEADER = """# Written by tools/write_stubs.py.
import builtins
from typing import Any

from distnn.core.tensor import Tensor
"""
# An elementwise op is written as a function that returns its operands, so its own annotation says nothing.
RETURNS_TENSOR = "ops/elementwise.py"


def spelled(annotation):
    if annotation is distnn.Tensor:
        return "Tensor"
    if annotation in (bool, int, float, str):
        return f"builtins.{annotation.__name__}"
    return "None" if annotation is None else "Any"


def declaration(name, function, is_method):
    signature, parts = inspect.signature(function), []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else " = ..."
        parts.append(
            f"{stars}{parameter.name}: {'Tensor' if parameter.annotation is distnn.Tensor else 'Any'}{default}"
        )
    if is_method:
        parts = ["self", *parts[not parts[0].startswith("*") :]]
    if name in ("__eq__", "__ne__"):
        return f"def {name}(self, other: Any) -> Any: ..."
    innermost = inspect.unwrap(function, stop=lambda layer: layer.__code__.co_filename.endswith(RETURNS_TENSOR))
    result = (
        "Tensor" if innermost.__code__.co_filename.endswith(RETURNS_TENSOR) else spelled(signature.return_annotation)
    )
    return f"def {name}({', '.join(parts)}) -> {result}: ..."


def stubs():
    methods = [
        declaration(name, member, True) if inspect.isfunction(member) else f"{name}: Any"
        for name, member in sorted(BOUND.items())
    ]
    methods.append("def __getattr__(self, name: str) -> Any: ...")  # users may hang anything on a tensor
    methods.append("def __setattr__(self, name: str, value: Any) -> None: ...")
    members = [(name, getattr(namespace, name)) for name in sorted(namespace.__all__)]
    functions = [declaration(name, x, False) if inspect.isfunction(x) else f"{name}: Any" for name, x in members]
    yield PACKAGE / "core/tensor_methods.pyi", "\n    ".join([HEADER + "\nclass TensorMethods:", *methods])
    yield PACKAGE / "ops/namespace.pyi", "\n".join([HEADER, f"__all__ = {[name for name, _ in members]}", *functions])


if __name__ == "__main__":
    for path, text in stubs():
        if "--check" not in sys.argv:
            path.write_text(text + "\n")
        elif path.read_text() != text + "\n":
            sys.exit(f"{path} is out of date; run tools/write_stubs.py")
