"""What the collectives do alike with their arguments."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from distnn.autograd.aliasing import check_writable
from distnn.autograd.modes import no_grad
from distnn.core import dtypes
from distnn.core.devices import CPU
from distnn.core.tensor import Tensor
from distnn.distributed.calls import Call
from distnn.distributed.process_group import ProcessGroup
from distnn.distributed.reduce_op import ReduceOp
from distnn.distributed.work import Work
from distnn.distributed.world import GroupMember, get_global_rank, get_group_rank, get_rank
from distnn_kernels import cpu

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BYTE = np.dtype(np.uint8)
_FOR_BOOLEANS = {ReduceOp.SUM: ReduceOp.BOR, ReduceOp.PRODUCT: ReduceOp.BAND}


def for_members(function: _Function) -> _Function:
    """On a rank that its `group` leaves out, the function warns and does nothing, as in PyTorch."""
    position = list(inspect.signature(function).parameters).index("group")

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if (args[position] if len(args) > position else kwargs.get("group")) != GroupMember.NON_GROUP_MEMBER:
            return function(*args, **kwargs)
        warnings.warn(f"{function.__name__} does nothing on rank {get_rank()}, which is not in the group", stacklevel=2)
        return None

    return cast(_Function, run)


def member(group: ProcessGroup, name: str, global_rank: int | None, group_rank: int | None) -> int:
    """The rank in `group` that `src` or `group_src`, or `dst` or `group_dst`, stands for."""
    if (global_rank is None) == (group_rank is None):
        raise ValueError(f"give either {name} or group_{name}, but got {global_rank} and {group_rank}")
    return get_group_rank(group, get_global_rank(group, group_rank) if group_rank is not None else global_rank or 0)


def describe(tensor: Tensor) -> str:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a Tensor, but got {type(tensor).__name__}")
    return _describe(tensor._array.dtype, tensor._array.shape)


def _describe(dtype: np.dtype, shape: tuple[int, ...]) -> str:
    return f"{dtypes.BY_NUMPY[dtype].name} {list(shape)}"


@functools.lru_cache(4096)
def plain_call(text: str) -> Call:
    return Call(text)


@functools.lru_cache(4096)
def reduction(name: str, op: ReduceOp, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[Call, int, np.dtype]:
    """The call, and the op and dtype that the kernel works with."""
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be a ReduceOp, not {op!r}")
    is_float, is_bitwise = dtype in dtypes.FLOATS, op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
    if is_bitwise if is_float else op is ReduceOp.AVG:
        raise RuntimeError(f"Cannot use ReduceOp.{op.name} with {dtypes.BY_NUMPY[dtype]}")
    call = Call(f"{name}({op.name}) of {_describe(dtype, shape)}")
    return (call, _FOR_BOOLEANS.get(op, op).value, _BYTE) if dtype == np.bool_ else (call, op.value, dtype)


def check_target(tensor: Tensor) -> None:
    """Collectives write outside the graph."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a Tensor, but got {type(tensor).__name__}")
    if tensor._device is not CPU or not tensor._array.flags.carray:
        with no_grad():
            check_writable(tensor, tracked=False)


def check_list(name: str, tensors: Sequence[Tensor] | None, count: int, like: Tensor | None) -> list[Tensor]:
    """`count` tensors with the dtype and the number of elements of `like`, if that is given."""
    if not isinstance(tensors, list | tuple) or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise (ValueError if tensors is None else TypeError)(f"{name} must be a list of tensors, not {tensors!r}")
    if len(tensors) != count:
        raise ValueError(f"{name} must hold a tensor for each of the {count} ranks, but holds {len(tensors)}")
    for tensor in tensors:
        if like is not None and (tensor.dtype, tensor.numel()) != (like.dtype, like.numel()):
            raise ValueError(f"{name} must hold tensors of {describe(like)}, but holds one of {describe(tensor)}")
    return list(tensors)


def flatten(tensor: Tensor) -> np.ndarray:
    """The elements in logical order, on the host: the tensor's own memory if that will do."""
    array, kernels = tensor._array, tensor._device.kernels
    if tensor._device is CPU and array.flags.c_contiguous:
        return array.ravel()
    return kernels.to_host(kernels.copy(array)).ravel()


def room_for(tensor: Tensor) -> np.ndarray:
    """Like `flatten`, for a tensor that is only written."""
    array = tensor._array
    return (
        array.ravel() if tensor._device is CPU and array.flags.c_contiguous else cpu.empty((array.size,), array.dtype)
    )


def write_back(tensor: Tensor, flat: np.ndarray) -> None:
    """Finish a write to what `flatten` or `room_for` gave."""
    array, kernels = tensor._array, tensor._device.kernels
    if tensor._device is not CPU or not array.flags.c_contiguous:
        kernels.copy_into(array, kernels.from_host(flat.reshape(array.shape)))
    tensor._storage.version += 1


def fill(tensor: Tensor, payload: np.ndarray) -> None:
    """Give the tensor these bytes."""
    flat = room_for(tensor)
    flat.view(_BYTE)[:] = payload.view(_BYTE)
    write_back(tensor, flat)


def start(group: ProcessGroup, async_op: bool, action: Callable[[], list[Tensor]]) -> Work | None:
    if async_op:
        return group.submit(action)
    action()
    return None
