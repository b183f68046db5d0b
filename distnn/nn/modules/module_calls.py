"""Calling a module, with its hooks."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from distnn.autograd.graph import record_several
from distnn.autograd.hooks import RemovableHandle
from distnn.autograd.modes import is_grad_enabled
from distnn.core.tensor import Tensor

Hook = Callable[..., Any]


class Hooked:
    """The part of `Module` that runs `forward` between its hooks."""

    forward: Callable[..., Any]
    _forward_pre_hooks: dict[int, Hook]
    _forward_hooks: dict[int, Hook]
    _backward_pre_hooks: dict[int, Hook]
    _backward_hooks: dict[int, Hook]
    _hooks_with_kwargs: dict[int, bool]
    _hooks_always_called: dict[int, bool]

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return new args; `hook(module, args, kwargs)` new (args, kwargs)."""
        handle = RemovableHandle(self._forward_pre_hooks, hook, prepend)
        handle.mark(self._hooks_with_kwargs, with_kwargs)
        return handle

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, output)`, or `hook(module, args, kwargs, output)`, may return a new output."""
        handle = RemovableHandle(self._forward_hooks, hook, prepend)
        handle.mark(self._hooks_with_kwargs, with_kwargs)
        handle.mark(self._hooks_always_called, always_call)
        return handle

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return a new grad_output."""
        return RemovableHandle(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return a new grad_input."""
        return RemovableHandle(self._backward_hooks, hook, prepend)

    register_backward_hook = register_full_backward_hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks:
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        waiting, output = dict(self._forward_hooks), None

        def call_forward_hook(key: int) -> Any:
            return waiting.pop(key)(self, args, *[kwargs] * (key in self._hooks_with_kwargs), output)

        try:
            for key, hook in list(self._forward_pre_hooks.items()):
                if key in self._hooks_with_kwargs:
                    args, kwargs = hook(self, args, kwargs) or (args, kwargs)
                elif (changed := hook(self, args)) is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
            watch = (
                _GradientWatch(self)
                if (self._backward_hooks or self._backward_pre_hooks) and is_grad_enabled()
                else None
            )
            args = watch.inputs(args) if watch else args
            output = self.forward(*args, **kwargs)
            for key in list(waiting):
                changed = call_forward_hook(key)
                output = output if changed is None else changed
            return watch.outputs(output) if watch else output
        except Exception:
            for key in [key for key in waiting if key in self._hooks_always_called]:
                with contextlib.suppress(Exception):  # the first error is the one to report
                    call_forward_hook(key)
            raise


def _intercepted(values: Sequence[Any], change: Callable[[tuple[Any, ...]], Sequence[Any]]) -> list[Any]:
    """`values`, with the gradients of those that have one passing together through `change`."""
    tracked = [x if isinstance(x, Tensor) and x.requires_grad else None for x in values]
    copies = [None if x is None else x.detach().clone() for x in tracked]  # a layer may work in place on its input

    def backward_hook_function(grads: dict[int, Tensor], needs: Any) -> Sequence[Any]:
        changed = change(tuple(grads.get(number) for number in range(len(needs))))
        if len(changed) != len(needs):
            raise RuntimeError(f"Backward hook returned {len(changed)} gradients, but {len(needs)} were expected")
        for grad in changed:
            if grad is not None:
                grad._storage.held = True
        return changed

    record_several(copies, backward_hook_function, tracked)  # type: ignore[arg-type]
    return [value if copy is None else copy for value, copy in zip(values, copies)]


class _GradientWatch:
    """Runs a module's backward hooks for one call."""

    def __init__(self, module: Hooked) -> None:
        self._module, self._grad_output = module, ()

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._input_count = len(args)
        self._has_tracked_input = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        return tuple(_intercepted(args, self._after))

    def outputs(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _intercepted([output], self._before)[0]
        values = _intercepted(output, self._before)
        return output._make(values) if hasattr(output, "_make") else tuple(values)

    def _before(self, grad_output: Any) -> Any:
        for hook in list(self._module._backward_pre_hooks.values()):
            changed = hook(self._module, grad_output)
            grad_output = grad_output if changed is None else changed
        self._grad_output = grad_output
        if not self._has_tracked_input:
            self._after((None,) * self._input_count)
        return grad_output

    def _after(self, grad_input: Any) -> Any:
        for hook in list(self._module._backward_hooks.values()):
            changed = hook(self._module, grad_input, self._grad_output)
            grad_input = grad_input if changed is None else changed
        self._grad_output = ()
        return grad_input
