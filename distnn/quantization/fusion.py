"""Join a layer with the batch norm and the ReLU after it."""

import copy
from collections.abc import Sequence
from typing import Any

from distnn import nn
from distnn.nn import intrinsic
from distnn.nn.utils.fusion import fuse_conv_bn_eval

# For each layer: the norm that folds into it, and what it becomes with a ReLU.
_PARTNERS: dict[type, tuple[Any, Any]] = {
    nn.Linear: (nn.BatchNorm1d, intrinsic.LinearReLU),
    nn.Conv1d: (nn.BatchNorm1d, intrinsic.ConvReLU1d),
    nn.Conv2d: (nn.BatchNorm2d, intrinsic.ConvReLU2d),
    nn.Conv3d: (nn.BatchNorm3d, intrinsic.ConvReLU3d),
    nn.BatchNorm2d: (None, nn.Sequential),
    nn.BatchNorm3d: (None, nn.Sequential),
}


def _fused(modules: list[Any]) -> nn.Module:
    layer, *rest = modules
    norm, with_relu = _PARTNERS.get(type(layer), (None, None))
    kinds = [type(module) for module in rest]
    if with_relu is None or kinds not in ([norm], [nn.ReLU], [norm, nn.ReLU]):
        raise AssertionError(
            f"cannot fuse {[type(module).__name__ for module in modules]}: "
            "expected a Linear or a Conv, followed by its BatchNorm, a ReLU, or both"
        )
    result = fuse_conv_bn_eval(layer, rest[0]) if kinds[0] is norm else layer
    if kinds[-1] is nn.ReLU:
        result = with_relu(result, rest[-1]).train(layer.training)
        if "qconfig" in vars(layer):
            result.qconfig = layer.qconfig
    return result


def fuse_modules(model: nn.Module, modules_to_fuse: Sequence[Any], inplace: bool = False) -> nn.Module:
    """Takes a list of names, or a list of such lists. The first module of each does the work of all; the others
    become `Identity`. A batch norm must be in evaluation mode.
    """
    model = model if inplace else copy.deepcopy(model)
    is_one_list = bool(modules_to_fuse) and isinstance(modules_to_fuse[0], str)
    for names in [modules_to_fuse] if is_one_list else modules_to_fuse:
        fused = _fused([model.get_submodule(name) for name in names])
        model.set_submodule(names[0], fused)
        for name in names[1:]:
            model.set_submodule(name, nn.Identity().train(fused.training))
    return model
