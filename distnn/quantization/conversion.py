"""Give a model observers, and then exchange its float layers for quantized ones."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from distnn import nn
from distnn.core import dtypes
from distnn.core.nesting import map_tensors
from distnn.nn import intrinsic, quantized
from distnn.ops.quantized import QuantizedTensor
from distnn.quantization.qconfig import default_dynamic_qconfig
from distnn.quantization.stubs import DeQuantStub, QuantStub

# Types match exactly, since a subclass may compute something else.
_STATIC: dict[type, Any] = {
    QuantStub: quantized.Quantize,
    DeQuantStub: quantized.DeQuantize,
    quantized.FloatFunctional: quantized.QFunctional,
    **dict.fromkeys([nn.Linear, intrinsic.LinearReLU], quantized.Linear),
    **dict.fromkeys([nn.Conv1d, intrinsic.ConvReLU1d], quantized.Conv1d),
    **dict.fromkeys([nn.Conv2d, intrinsic.ConvReLU2d], quantized.Conv2d),
    **dict.fromkeys([nn.Conv3d, intrinsic.ConvReLU3d], quantized.Conv3d),
}
_DYNAMIC: dict[type, Any] = dict.fromkeys([nn.Linear, intrinsic.LinearReLU], quantized.dynamic.Linear)


def _configured(
    module: nn.Module, spec: Mapping[Any, Any], inherited: Any = None, path: str = ""
) -> Iterator[tuple[Any, Any]]:
    """Each module that has a qconfig, with it: its own, or `spec`'s for its name or its type, or its parent's."""
    kind = type(module[0]) if isinstance(module, intrinsic.WithReLU) and type(module) not in spec else type(module)
    qconfig = getattr(module, "qconfig", spec.get(path, spec.get(kind, inherited)))
    if qconfig is not None:
        yield module, qconfig
    if type(module) not in _STATIC:
        for name, child in module.named_children():
            yield from _configured(child, spec, qconfig, f"{path}.{name}" if path else name)


def _is_dynamic(qconfig: Any) -> bool:
    return qconfig.activation is None or getattr(qconfig.activation(), "is_dynamic", False)


def _observe(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if type(module) is not QuantStub:
        module.activation_pre_process(*args, *kwargs.values())
    module.activation_post_process(output)


def _attach(module: Any, name: str, observer: nn.Module) -> None:
    if isinstance(module, nn.Sequential):  # it would run a child as one of its steps
        vars(module)[name] = observer
    else:
        module.add_module(name, observer)


def prepare(model: nn.Module, inplace: bool = False) -> nn.Module:
    """Add observers wherever a `qconfig` attribute applies. Then run typical inputs through the result."""
    model = model if inplace else copy.deepcopy(model)
    chosen = {module: qconfig for module, qconfig in _configured(model, {}) if type(module) in _STATIC}
    if not chosen:
        warnings.warn("no layer that can be quantized has a qconfig; set model.qconfig first", stacklevel=2)
    for module, qconfig in chosen.items():
        module.qconfig = qconfig
        if type(module) is DeQuantStub or _is_dynamic(qconfig):
            continue
        _attach(module, "activation_post_process", qconfig.activation())
        if type(module) is quantized.FloatFunctional:
            continue
        if type(module) is not QuantStub:  # floats may reach any layer, from the caller or from an op without int8
            _attach(module, "activation_pre_process", qconfig.activation())
        if _observe not in module._forward_hooks.values():
            module.register_forward_hook(_observe, prepend=True, with_kwargs=True)
    return model


def _exchanged(model: nn.Module, kinds: Mapping[nn.Module, Any]) -> nn.Module:
    """Put `kind.from_float(module)`, with the user's forward hooks, in each place where a module of `kinds` is."""
    twins = {}
    for module, kind in kinds.items():
        twin = twins[module] = kind.from_float(module).train(module.training)
        twin._forward_hooks.update({key: hook for key, hook in module._forward_hooks.items() if hook is not _observe})
        for table in ("_forward_pre_hooks", "_hooks_with_kwargs", "_hooks_always_called"):
            getattr(twin, table).update(getattr(module, table))
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in twins:
                parent.add_module(name, twins[child])
    return twins.get(model, model)


def _return_floats(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return map_tensors(lambda x: x.dequantize() if type(x) is QuantizedTensor else x, output)


def convert(
    module: nn.Module, mapping: Mapping[type, Any] | None = None, inplace: bool = False, remove_qconfig: bool = True
) -> nn.Module:
    """Quantize a prepared model. `mapping` gives, for a float type, a class with a `from_float(layer)`."""
    model = module if inplace else copy.deepcopy(module)
    kinds = {}
    for layer, qconfig in _configured(model, {}):
        is_dynamic = _is_dynamic(qconfig)
        kind = (mapping or (_DYNAMIC if is_dynamic else _STATIC)).get(type(layer))
        if kind is None:
            continue
        observer = getattr(layer, "activation_post_process", None)
        if not (mapping or is_dynamic or type(layer) is DeQuantStub or hasattr(observer, "calculate_qparams")):
            raise RuntimeError(f"a {type(layer).__name__} has no observers; call prepare() before convert()")
        layer.qconfig, kinds[layer] = qconfig, kind
    model = _exchanged(model, kinds)
    if kinds and quantized.Quantize not in kinds.values():
        model.register_forward_hook(_return_floats, prepend=True)
    for layer in model.modules() if remove_qconfig else ():
        vars(layer).pop("qconfig", None)
    return model


def quantize(
    model: nn.Module,
    run_fn: Callable[..., Any],
    run_args: Sequence[Any],
    mapping: Mapping[type, Any] | None = None,
    inplace: bool = False,
) -> nn.Module:
    """`prepare`, calibrate by `run_fn(model, *run_args)`, and `convert`."""
    model = prepare(model, inplace).eval()
    run_fn(model, *run_args)
    return convert(model, mapping, inplace=True)


def quantize_dynamic(
    model: nn.Module,
    qconfig_spec: Any = None,
    dtype: Any = dtypes.qint8,
    mapping: Mapping[type, Any] | None = None,
    inplace: bool = False,
) -> nn.Module:
    """Give Linear layers int8 weights, without calibration.

    `qconfig_spec` is a set of the types and names of the modules to change, or a dict from those to a QConfig.
    """
    if dtype is not dtypes.qint8:
        raise ValueError(f"quantize_dynamic supports only dtype=distnn.qint8, but got {dtype}")
    spec = {nn.Linear} if qconfig_spec is None else qconfig_spec
    spec = spec if isinstance(spec, Mapping) else dict.fromkeys(spec, default_dynamic_qconfig)
    model, mapping = (model if inplace else copy.deepcopy(model)).eval(), mapping or _DYNAMIC
    kinds, skipped = {}, set()
    for layer, qconfig in _configured(model, spec):
        if type(layer) in mapping:
            layer.qconfig, kinds[layer] = qconfig, mapping[type(layer)]
        elif type(layer) in spec and not list(layer.children()):
            skipped.add(type(layer).__name__)
    if skipped:
        warnings.warn(f"{', '.join(sorted(skipped))} cannot be quantized dynamically, and stays float", stacklevel=2)
    return _exchanged(model, kinds)
