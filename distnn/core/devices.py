"""Where a tensor lives, and whose kernels work on it."""

from typing import Any

import distnn_kernels.cpu

# A device type's kernels: a module with the names of `distnn_kernels.cpu`.
KERNELS: dict[str, Any] = {"cpu": distnn_kernels.cpu}
_KNOWN_TYPES = ("cpu", "cuda", "meta", "mps", "xpu")


class device:
    """`device("cpu")`, `device("cuda:1")` or `device("cuda", 1)`. Naming a device does not need it to exist."""

    type: str
    index: int | None
    kernels: Any

    def __init__(self, type: "str | int | device", index: int | None = None) -> None:
        if not isinstance(type, str | int | device):
            raise TypeError(f"a device is named by a string or an index, not by {type!r}")
        name = f"cuda:{type}" if isinstance(type, int) else str(type)
        self.type, colon, number = (name if index is None else f"{name}:{index}").partition(":")
        if self.type not in (*_KNOWN_TYPES, *KERNELS) or (colon and not number.isdecimal()):
            raise RuntimeError(f"Invalid device string: '{self.type}{colon}{number}'")
        self.index = int(number) if colon else None
        self.name = self.type if self.index is None else f"{self.type}:{self.index}"
        self.kernels = KERNELS.get(self.type)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"device(type='{self.type}'{'' if self.index is None else f', index={self.index}'})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)


CPU = device("cpu")
_in_use = {"cpu": CPU}


def resolve(given: Any, fallback: device = CPU) -> device:
    """A `device=` argument as the one object that all tensors on that device share."""
    if given is None or given is fallback:
        return fallback
    wanted = device(given)
    if wanted.kernels is None:
        raise RuntimeError(f"device '{wanted}' is not available: distnn has kernels for {', '.join(KERNELS)} only")
    name = "cpu" if wanted.type == "cpu" else f"{wanted.type}:{wanted.index or 0}"
    return _in_use.setdefault(name, device(name))
