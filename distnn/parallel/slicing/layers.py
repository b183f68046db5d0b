"""What a layer does once each rank holds only a slice of its parameters."""

import functools
from typing import Any

from distnn import distributed as dist
from distnn.autograd.engine import current_pass
from distnn.autograd.modes import mode
from distnn.core.nesting import tensors_in
from distnn.core.placement import Split
from distnn.core.tensor import Tensor
from distnn.nn import Module
from distnn.nn import functional as F
from distnn.nn.functional.embeddings import as_indices, check_rows
from distnn.parallel.collective_ops import share_replica, sum_partials, take_part
from distnn.parallel.replicas import first_drifted
from distnn.parallel.slicing.spread import SpreadTensor, own_masks, part_of, whole

_CHECK_EVERY = 128  # calls of a layer


class Scope:
    """Knows whether a call of the model is under way."""

    def __init__(self) -> None:
        self._depth = 0

    def watch(self, module: Module) -> None:
        module.register_forward_pre_hook(self._enter, prepend=True)
        module.register_forward_hook(self._leave, always_call=True)

    @property
    def is_running(self) -> bool:
        return self._depth > 0 or (mode.enabled and current_pass() is not None)  # as when a checkpoint is replayed

    def _enter(self, module: Module, args: Any) -> None:
        self._depth += 1

    def _leave(self, module: Module, args: Any, output: Any) -> None:
        self._depth -= 1


def gather_output(module: Module, args: Any, output: Any) -> None:
    """A forward hook, after which one rank alone may look at the output."""
    for result in tensors_in(output):
        whole(result)


class _SlicedParameter:
    """To a running model's own code, as in `F.linear(x, self.embed.weight)`, a parameter is the serial one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: Any = None) -> Any:
        if layer is None:
            return self
        part = vars(layer)[self._name]
        return SpreadTensor(part, layer._splits[self._name]) if layer._scope.is_running else part

    def __set__(self, layer: Any, value: Any) -> None:
        vars(layer)[self._name] = value


class Sliced(Module):
    """Goes before a layer's own class. `_own` gives this rank's slice, or what `fully_shard` has put in its place."""

    _group: dist.ProcessGroup
    _splits: dict[str, Split]
    _scope: Scope
    _path: str
    _calls = 0

    def _own(self, name: str) -> Any:
        return vars(self)[name]

    def _check_replicas(self, input: Tensor) -> None:
        """At the first calls, and now and then."""
        self._calls += 1
        if self._calls > 2 and self._calls % _CHECK_EVERY:
            return
        if (
            first_drifted([(self._path, input if input.is_floating_point() else input.double())], self._group)
            is not None
        ):
            raise RuntimeError(
                f"the ranks of a tensor-parallel group gave `{self._path}` different inputs. They need the same batch "
                "(give a DistributedLoader the data-parallel group) and the same seed."
            )

    def _summed(self, partial: Tensor, bias: Tensor | None) -> Tensor:
        total = sum_partials(partial, self._group)
        return total if bias is None else total + bias.to(total.dtype)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"ranks={self._group.size()}")))


@functools.cache
def sliced_class(kind: type, original: type, names: tuple[str, ...]) -> type:
    return type(f"{kind.__name__}{original.__name__}", (kind, original), {x: _SlicedParameter(x) for x in names})


class ColumnParallel(Sliced):
    def forward(self, input: Tensor) -> Tensor:
        self._check_replicas(whole(input))
        part = F.linear(share_replica(input, self._group), self._own("weight"), self._own("bias"))
        return SpreadTensor(part, self._splits["weight"]._replace(dim=part.ndim - 1))


class RowParallel(Sliced):
    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1:] != (self.in_features,):
            raise RuntimeError(f"`{self._path}` takes {self.in_features} features, but got shape {list(input.shape)}")
        if input._spread is None:
            self._check_replicas(input)
        part = part_of(input, self._splits["weight"]._replace(dim=input.ndim - 1))
        return self._summed(F.linear(part, self._own("weight")), self._own("bias"))


class VocabularyParallel(Sliced):
    def forward(self, input: Tensor) -> Tensor:
        indices = as_indices(input, "indices").reshape(-1)
        self._check_replicas(indices)
        check_rows(indices, self.num_embeddings, IndexError)
        (own,) = self._splits["weight"].ranges[self._group.rank()]
        places = ((indices >= own.start) & (indices < own.stop)).nonzero().view(-1)
        padding = self.padding_idx - own.start if self.padding_idx is not None and self.padding_idx in own else None
        options = (padding, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse)
        rows = F.embedding(indices[places] - own.start, self._own("weight"), *options)
        partial = rows.new_zeros(len(indices), self.embedding_dim).index_copy(0, places, rows)
        return sum_partials(partial.view(*input.shape, self.embedding_dim), self._group)


class HeadParallel(Sliced):
    _heads: Split

    def _own_mask(self, mask: Tensor | None) -> Tensor | None:
        """(batch * heads, queries, keys) has a mask for each head."""
        if mask is None or mask.ndim != 3:
            return None if mask is None else share_replica(mask, self._group)
        if len(mask) % self.num_heads:
            raise RuntimeError(f"a 3D attn_mask needs batch * {self.num_heads} masks, but has shape {list(mask.shape)}")
        return take_part(mask.unflatten(0, (-1, self.num_heads)), self._heads._replace(dim=1)).flatten(0, 1)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        self._check_replicas(whole(query))
        inputs = (query, key, value, key_padding_mask)
        shared: Any = {x: share_replica(x, self._group) for x in dict.fromkeys(inputs) if x is not None}
        heads, own = len(self._heads.ranges[self._group.rank()][0]), self._own
        with own_masks(self._heads):
            partial, weights = F.multi_head_attention_forward(
                shared[query], shared[key], shared[value], self.embed_dim, heads, own("in_proj_weight"),
                own("in_proj_bias"), own("bias_k"), own("bias_v"), self.add_zero_attn, self.dropout,
                self.out_proj._own("weight"), None, self.training, shared.get(key_padding_mask), need_weights,
                self._own_mask(attn_mask), not self._qkv_same_embed_dim, own("q_proj_weight"), own("k_proj_weight"),
                own("v_proj_weight"), average_attn_weights=average_attn_weights, is_causal=is_causal,
                batch_first=self.batch_first, head_dim=self.head_dim,
            )  # fmt: skip
        if weights is not None and average_attn_weights:
            weights = sum_partials(weights * (heads / self.num_heads), self._group)
        elif weights is not None:
            weights = SpreadTensor(weights, self._heads._replace(dim=weights.ndim - 3))
        return self._summed(partial, self.out_proj.bias), weights
