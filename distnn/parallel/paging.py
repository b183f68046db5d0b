"""Build a model that is too large for one rank.

The building code runs as it would in one process, on every rank. A large parameter is whole only while that code is
using it: touching another puts it back into shards, and touching it again gathers it.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from distnn import distributed as dist
from distnn.autograd.modes import setting
from distnn.core.placement import Split
from distnn.core.tensor import Tensor, wrap
from distnn.nn import Module, Parameter
from distnn.parallel.shards import Exchange, shard_split
from distnn.parallel.splits import local_part

_PAGED_ELEMENTS = 1 << 12


class _Pager:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.numbers = group, itertools.count()
        self.resident: list[_Page] = []
        self.parameters: list[weakref.ref[Tensor]] = []

    def adopt(self, parameter: Tensor) -> None:
        if type(parameter) is Parameter and parameter.numel() >= _PAGED_ELEMENTS:
            array = parameter.__dict__.pop("_array")
            parameter._page = _Page(self, parameter._device)
            parameter.__class__ = _PagedParameter
            parameter._array = array
            self.parameters.append(weakref.ref(parameter))

    def make_room(self) -> None:
        """The latest page stays, so that an op on two parameters does not go back and forth between them."""
        self.resident = [page for page in self.resident[:-1] if not page.page_out()] + self.resident[-1:]


class _Page:
    """A parameter's memory: whole, or else a shard."""

    def __init__(self, pager: _Pager, device: Any) -> None:
        self.pager, self._device, self._number = pager, device, next(pager.numbers)
        self.whole: Any = None
        self.shard: Any = None
        self.split: Any = None
        self._loans: list[Any] = []

    def set(self, whole: Any) -> None:
        if self.whole is None:
            self.pager.make_room()
            self.pager.resident.append(self)
        self.whole, self.shard = self._device.kernels.contiguous(whole), None

    def get(self) -> Any:
        if self.whole is None:
            self.pager.make_room()
            self.set(Exchange(self.split, self._number).gather(self.shard, self._device))
        array, users = self._device.kernels.watched_alias(self.whole)
        self._loans = [loan for loan in self._loans if loan() is not None] + [users]
        return array

    def page_out(self, even_in_use: bool = False) -> bool:
        """Declines while a view is alive, since a write through it would be lost."""
        if not even_in_use and any(loan() is not None for loan in self._loans):
            return False
        self.split = shard_split(self.whole.shape, self.pager.group)
        self.shard, self.whole = local_part(wrap(self.whole, self._device), [self.split])._array, None
        return True


class _PagedParameter(Parameter):
    _page: _Page

    @property
    def _array(self) -> Any:
        return self._page.get()

    @_array.setter
    def _array(self, array: Any) -> None:
        self._page.set(array)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = Parameter(self.detach().clone(), self.requires_grad)
        self._page.pager.adopt(twin)
        return twin


def build_in_shards(build: Callable[[], Module], group: dist.ProcessGroup) -> tuple[Module, dict[Tensor, Split]]:
    """The model, and how each of the parameters that now hold only this rank's shard was split."""
    pager, splits = _Pager(group), {}
    try:
        with setting(on_new_parameter=pager.adopt):
            model = build()
    finally:
        for page in pager.resident:
            page.page_out(even_in_use=True)
        for parameter in [alive for reference in pager.parameters if (alive := reference()) is not None]:
            page = parameter.__dict__.pop("_page")
            parameter.__class__ = Parameter
            parameter.data, splits[parameter] = wrap(page.shard, parameter._device), page.split
    if not isinstance(model, Module):
        raise TypeError(f"fully_shard takes a module or a function that builds one, but got a {type(model).__name__}")
    return model, splits
