"""Tensors under `pickle`, `copy.copy` and `copy.deepcopy`, and between processes."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any

from distnn.core import devices, dtypes
from distnn.core.binding import method
from distnn.core.tensor import Storage, Tensor, wrap

# A tensor's other attributes are its user's, and travel with it.
_OWN_ATTRIBUTES = frozenset([*Tensor.__annotations__, "_private", "_frozen_leaf"])


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def leaf_of_type(kind: type[Tensor], data: Tensor, requires_grad: bool) -> Any:
    """An instance of a Tensor class over `data`'s memory. Its constructor, which may take anything, does not run."""
    leaf = object.__new__(kind)
    leaf._array, leaf._storage, leaf._device = data._exposed(), data._storage, data._device
    return leaf.requires_grad_(requires_grad)


@method()
def as_subclass(self: Tensor, cls: type[Tensor]) -> Any:
    """An alias of another Tensor class, in the same graph."""
    twin = self.view(self.shape)
    twin.__class__ = cls
    return twin


def _unpickled(kind: type[Tensor], bits: Any, dtype: dtypes.dtype, device: str, requires_grad: bool) -> Tensor:
    place = devices.resolve(device)
    array = bits if bits.flags.writeable else bits.copy("K")
    return leaf_of_type(kind, wrap(place.kernels.from_host(array.view(dtype.numpy)), place), requires_grad)


@method()
def __reduce_ex__(self: Tensor, protocol: int) -> tuple[Any, ...]:
    """The tensor's own elements, without its gradient or its history."""
    host = self._device.kernels.to_host(self._exposed())
    bits = host.view(f"u{host.itemsize}")
    return (
        _unpickled,
        (type(self), bits, self.dtype, str(self._device), self.requires_grad),
        user_attributes(self) or None,
    )


@method()
def is_shared(self: Tensor) -> bool:
    return self._device is devices.CPU and self._device.kernels.is_shared(self._array)


@method()
def share_memory_(self: Tensor) -> Tensor:
    """Move to memory that `multiprocessing` shares instead of copying. Aliases that were made earlier stay behind."""
    if self._device is devices.CPU and not is_shared(self):
        self.data = wrap(self._device.kernels.shared_copy(self._array))
    return _sent_by_reference(self)


def _sent_by_reference(tensor: Tensor) -> Tensor:
    for kind in (Tensor, type(tensor)):  # a pickler goes by the exact type, and aliases are plain tensors
        ForkingPickler.register(kind, _reduce_for_process)
    return tensor


def _reduce_for_process(tensor: Tensor) -> tuple[Any, ...]:
    if not is_shared(tensor):
        return tensor.__reduce_ex__(0)
    handle = tensor._device.kernels.shared_handle(tensor._array)
    return _received, (type(tensor), handle, tensor.dtype, tensor.requires_grad), user_attributes(tensor) or None


def _received(kind: type[Tensor], handle: Any, dtype: dtypes.dtype, requires_grad: bool) -> Tensor:
    data = wrap(devices.CPU.kernels.open_shared(handle, dtype.numpy))
    return _sent_by_reference(leaf_of_type(kind, data, requires_grad))


@method()
def __copy__(self: Tensor) -> Tensor:
    twin = leaf_of_type(type(self), self, self.requires_grad)
    vars(twin).update(user_attributes(self))
    return twin


def _copied_data(tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Aliases that one `deepcopy` meets stay aliases: a view's whole base is copied, once."""
    kernels, array, base = tensor._device.kernels, tensor._exposed(), tensor._base
    if not array.size:
        return tensor.detach().clone()
    blocks = memo.setdefault((Storage, tensor._storage), [])
    for original, twin, storage in blocks:
        if (found := kernels.counterpart(array, original, twin)) is not None:
            return wrap(found, tensor._device, storage)
    original = kernels.spanned(base._array if base is not None and base._storage is tensor._storage else array)
    if kernels.counterpart(array, original, original) is None:  # `as_strided` can reach outside its base
        original = kernels.spanned(array)
    twin, storage = kernels.copy(original), Storage()
    blocks.append((original, twin, storage))
    return wrap(kernels.counterpart(array, original, twin), tensor._device, storage)


@method()
def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError(
            f"Only Tensors created explicitly by the user (graph leaves) support deepcopy, but this one comes from "
            f"{self.grad_fn.name()}; detach() it first"
        )
    twin = memo[id(self)] = leaf_of_type(type(self), _copied_data(self, memo), self.requires_grad)
    twin._grad = copy.deepcopy(self._grad, memo)
    vars(twin).update(copy.deepcopy(user_attributes(self), memo))
    return twin
