"""Tensor parallelism: each rank holds a slice of a layer's weights, and all work on the same batch."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from distnn import distributed as dist
from distnn.core.placement import TENSOR, Split, placement_of
from distnn.core.random import default_generator
from distnn.core.tensor import Tensor
from distnn.distributed.world import resolve
from distnn.nn import Embedding, Linear, Module, MultiheadAttention
from distnn.nn.modules.linear import NonDynamicallyQuantizableLinear
from distnn.parallel.data_parallel import DistributedDataParallel
from distnn.parallel.replicas import broadcast_all, check_same_structure
from distnn.parallel.slicing import layers
from distnn.parallel.slicing.regions import shared_out
from distnn.parallel.splits import add_split, local_part, make_split

__all__ = ["Column", "Row", "Vocabulary", "shard_tensors"]

Model = TypeVar("Model", bound=Module)


@dataclasses.dataclass(frozen=True)
class Column:
    """Splits a Linear's outputs. They are `parts` equal runs, such as queries, keys and values, and each rank gets
    whole multiples of `unit`, such as a head's width, of each run.
    """

    parts: int = 1
    unit: int = 1


@dataclasses.dataclass(frozen=True)
class Row:
    """Splits a Linear's inputs, in whole multiples of `unit`."""

    unit: int = 1


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Splits an Embedding's rows or a Linear's outputs. Without `gather`, the model returns its outputs still spread
    over the ranks, for `parallel.cross_entropy`; any other use of them is then a collective.
    """

    gather: bool = True


@dataclasses.dataclass(frozen=True)
class _Heads:
    pass


Style = Column | Row | Vocabulary | _Heads
_STYLES: dict[str, Style] = {"column": Column(), "row": Row(), "heads": _Heads(), "vocabulary": Vocabulary()}
_KINDS: dict[type, tuple[type[Module], ...]] = {
    Column: (Linear,),
    Row: (Linear,),
    _Heads: (MultiheadAttention,),
    Vocabulary: (Embedding, Linear),
}


class _Slicing(NamedTuple):
    """What becomes of one layer."""

    path: str
    kind: type
    splits: dict[str, Split]  # by parameter name
    heads: Split | None = None


def _check_kind(path: str, layer: Module, style: Style, given: Any) -> None:
    kinds = _KINDS[type(style)]
    if not any(isinstance(layer, kind) and type(layer).forward is kind.forward for kind in kinds):
        names = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
        raise ValueError(
            f"{given!r} splits an {names} with its usual forward, but `{path}` is a {type(layer).__name__}"
        )
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        raise ValueError(f"`{path}` is part of an attention layer; give that layer the style 'heads'")


def _matches(model: Module, plan: Mapping[str, str | Style]) -> dict[Module, tuple[str, Style]]:
    modules = list(model.named_modules(remove_duplicate=False))
    matches: dict[Module, tuple[str, Style]] = {}
    for pattern, given in plan.items():
        style = _STYLES.get(given) if isinstance(given, str) else given
        if not isinstance(style, Style):
            raise ValueError(f"a style is one of {list(_STYLES)}, or a Column, Row or Vocabulary; got {given!r}")
        found = [(path, layer) for path, layer in modules if fnmatch.fnmatchcase(path, pattern)]
        if not found:
            able = [path for path, layer in modules if isinstance(layer, _KINDS[type(style)])]
            raise ValueError(f"the plan's pattern {pattern!r} matches no module; {given!r} could apply to {able[:20]}")
        for path, layer in found:
            _check_kind(path, layer, style, given)
            if matches.setdefault(layer, (path, style))[1] != style:
                raise ValueError(f"the plan gives `{path}` two styles, {matches[layer][1]} and {style}")
    return matches


def _slicings(path: str, layer: Module, style: Style, group: dist.ProcessGroup) -> dict[Module, _Slicing]:
    def along(dim: int, size: int, unit: int = 1, parts: int = 1) -> Split:
        if unit < 1 or parts < 1 or size % (unit * parts):
            raise ValueError(f"the {size} features of `{path}` are not {parts} equal parts in units of {unit}")
        if (units := size // (unit * parts)) < group.size():
            noun = "heads" if isinstance(style, _Heads) else "units"
            raise ValueError(f"`{path}` has {units} {noun} to share out, which is too few for {group.size()} ranks")
        return make_split(TENSOR, group, dim, shared_out(size, group.size(), unit, parts))

    if isinstance(style, _Heads):
        heads, width, depth = along(0, layer.num_heads), layer.embed_dim, layer.head_dim
        splits = dict.fromkeys(("in_proj_weight", "in_proj_bias"), along(0, 3 * width, depth, 3))
        splits |= dict.fromkeys(("q_proj_weight", "k_proj_weight", "v_proj_weight"), along(0, width, depth))
        splits |= dict.fromkeys(("bias_k", "bias_v"), along(2, width, depth))
        output = _slicings(f"{path}.out_proj", layer.out_proj, Row(depth), group)
        return {layer: _Slicing(path, layers.HeadParallel, splits, heads)} | output
    if isinstance(style, Row):
        return {layer: _Slicing(path, layers.RowParallel, {"weight": along(1, layer.in_features, style.unit)})}
    if isinstance(layer, Embedding):
        return {layer: _Slicing(path, layers.VocabularyParallel, {"weight": along(0, layer.num_embeddings)})}
    column = style if isinstance(style, Column) else Column()
    split = along(0, layer.out_features, column.unit, column.parts)
    return {layer: _Slicing(path, layers.ColumnParallel, {"weight": split, "bias": split})}


def _parameter_splits(model: Module, slicings: Mapping[Module, _Slicing]) -> dict[Tensor, Split]:
    for layer, slicing in slicings.items():
        missing = [x for x in slicing.splits if x not in layer._parameters and getattr(layer, x) is not None]
        if missing:
            raise ValueError(f"`{slicing.path}` computes its {missing[0]} from other parameters, so it cannot be split")
    uses: dict[Tensor, tuple[str, Split | None]] = {}
    for path, layer in model.named_modules():
        for name, parameter in layer.named_parameters(path, recurse=False, remove_duplicate=False):
            split = slicings[layer].splits.get(name.rpartition(".")[2]) if layer in slicings else None
            if uses.setdefault(parameter, (name, split))[1] != split:
                raise ValueError(f"`{uses[parameter][0]}` and `{name}` are tied, so the plan must split both alike")
    return {parameter: split for parameter, (_, split) in uses.items() if split is not None}


def _start_alike(model: Module, slicings: Mapping[Module, _Slicing], group: dist.ProcessGroup) -> None:
    """Take the first rank's weights and random numbers."""
    named = [*model.named_parameters(), *model.named_buffers()]
    check_same_structure(named, group)
    plan = {
        each.path: [(split.dim, repr(split.ranges)) for split in each.splits.values()] for each in slicings.values()
    }
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, (repr(sorted(plan.items())), default_generator.stream), group)
    if len({theirs for theirs, _ in everyone}) > 1:
        raise ValueError("the ranks of a tensor-parallel group were given different plans")
    state = default_generator.get_state()
    for tensor in (state, *(tensor for _, tensor in named)):  # one at a time, for a model that is built in shards
        broadcast_all([tensor], 0, group)
    default_generator.set_state(state).stream = everyone[0][1]


def shard_tensors(model: Model, plan: Mapping[str, str | Style], group: dist.ProcessGroup | None = None) -> Model:
    """Keep only this rank's slice of each layer that `plan` names. It changes `model` in place, and returns it.

    `plan` maps patterns of module names, such as "blocks.*.up", to "column" or "row" (Linear), "heads"
    (MultiheadAttention), "vocabulary" (Embedding, or the output Linear), or a `Column`, `Row` or `Vocabulary`.
    Every plan gives the serial model's results. The ranks of `group` take the first one's weights and random state,
    and must all run every forward pass, on the same inputs. Other parallelism and the optimizer come afterwards.
    """
    group = resolve(group)
    is_wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    if is_wrapped or any(map(placement_of, model.parameters())):
        raise ValueError("the model is parallel already; call shard_tensors once, on the serial model, before the rest")
    matches = _matches(model, plan)
    slicings: dict[Module, _Slicing] = {}
    for layer, (path, style) in matches.items():
        slicings |= _slicings(path, layer, style, group)
    splits = _parameter_splits(model, slicings)
    if group.size() == 1:
        return model
    _start_alike(model, slicings, group)
    for parameter, split in splits.items():
        parameter.data, parameter.grad = local_part(parameter, [split]), None
        add_split(parameter, split)

    if all(style != Vocabulary(gather=False) for _, style in matches.values()):
        model.register_forward_hook(layers.gather_output)
    scope = layers.Scope()
    for module in model.modules():
        if module is model or (module not in slicings and not slicings.keys().isdisjoint(module.modules())):
            scope.watch(module)
    for layer, (path, kind, by_name, heads) in slicings.items():
        present = tuple(name for name in by_name if vars(layer)[name] is not None)
        original: type = type(layer)
        layer.__class__ = layers.sliced_class(kind, original, present)
        vars(layer).update(_group=group, _splits=by_name, _scope=scope, _path=path, _heads=heads)
    return model
