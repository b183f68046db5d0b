"""What a device provides to run a composed op, and its gradient, in few passes."""

from collections.abc import Sequence
from typing import Any, Protocol


class Fused(Protocol):
    # The positions of the arguments whose values `backward` reads, and "result" if it reads a result.
    # Changing one of them in place before then is an error.
    reads: tuple[int | str, ...]

    def forward(self, needs: Sequence[Any], /, *arguments: Any) -> tuple[Any, Any] | None:
        """(result or tuple of results, what `backward` needs), or None where the kernel does not apply.

        Arguments are the op's, with arrays for tensors. `needs[i]` is true if argument i wants a gradient.
        """

    def backward(self, gradient: Any, needs: Sequence[Any], kept: Any, /) -> Sequence[Any]:
        """A new array, or None, for each leading argument. Neither `gradient` nor `kept` may change.

        With several results, `gradient` is a list, with None for a result that was not used.
        """
