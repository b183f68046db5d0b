"""Pipeline parallelism: each rank holds some of a model's layers, and micro-batches flow through them."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from distnn import distributed as dist
from distnn.autograd import enable_grad, no_grad
from distnn.core import dtypes
from distnn.core.nesting import tensors_in
from distnn.core.placement import STAGES, even_shares
from distnn.core.tensor import Tensor
from distnn.distributed.world import resolve
from distnn.nn import Module, ModuleList, Parameter
from distnn.nn.modules.batchnorm import _BatchNorm
from distnn.ops.creation import empty, tensor
from distnn.ops.joining import cat
from distnn.parallel.data_parallel import DistributedDataParallel
from distnn.parallel.fully_sharded import FullyShardedDataParallel, fully_shard
from distnn.parallel.pipelining.execution import Execution
from distnn.parallel.pipelining.microbatches import batch_size, cut, items_averaged, join, loss_option
from distnn.parallel.pipelining.partition import as_sequential, partition
from distnn.parallel.pipelining.schedules import check_name, make_schedule, simulate
from distnn.parallel.pipelining.ties import Ties
from distnn.parallel.shares import check_not_read_ahead
from distnn.parallel.splits import add_split, make_split
from distnn.utils.data import DistributedLoader

__all__ = ["Pipeline", "make_schedule", "simulate"]

_BATCH_NORM = (
    "the model has batch norms in training mode, whose statistics would cover one micro-batch and not the batch. "
    "Pass allow_batch_norm=True to accept that, or put them in eval mode."
)


def _measures_batches(model: Module) -> bool:
    return any(isinstance(x, _BatchNorm) and (x.training or x.running_mean is None) for x in model.modules())


class Pipeline(Module):
    """Keeps this rank's stage of `model`, a Sequential or a list of layers, under the layers' own names.

    Stages start at the layers that `split_at` names or numbers. Otherwise they are balanced by their weights or, given
    a `sample` input, by their multiply-adds. The "interleaved" schedule gives each rank `chunks` stages.
    The ranks of `data_group` hold the same stage and get different samples; with `shard`, they each store a part of it.
    """

    def __init__(
        self,
        model: Any,
        microbatches: int = 8,
        schedule: str = "1f1b",
        group: dist.ProcessGroup | None = None,
        data_group: dist.ProcessGroup | None = None,
        *,
        split_at: Sequence[int | str] | None = None,
        sample: Any = None,
        chunks: int = 2,
        loader: DistributedLoader | None = None,
        shard: bool = False,
        allow_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        model, group = as_sequential(model), resolve(group)
        check_name(schedule)
        if microbatches < 1 or chunks < 1:
            raise ValueError(f"microbatches and chunks must be positive, but got {microbatches} and {chunks}")
        self._chunks = chunks if schedule == "interleaved" else 1
        stages = partition(model, group.size() * self._chunks, split_at, sample)
        replicas = 1 if data_group is None else dist.get_world_size(data_group)
        if replicas > 1 and len(set(group.ranks) & set(resolve(data_group).ranks)) > 1:
            raise ValueError("group and data_group must be different axes of a Mesh, with only this rank in common")
        if loader is not None and loader.ranks != replicas:
            raise ValueError(f"the loader shares batches among {loader.ranks} ranks, but data_group has {replicas}")
        self._allows_batch_norm = allow_batch_norm or microbatches == replicas == 1
        if _measures_batches(model) and not self._allows_batch_norm:
            raise ValueError(_BATCH_NORM)

        self.microbatches, self.schedule, self._loader = microbatches, schedule, loader
        self._group, self._data_group = dist.new_group(group.ranks), data_group if replicas > 1 else None
        self._serial_keys, self._stage_count = list(model.state_dict()), len(stages)
        self._own = {number: stages[number] for number in range(group.rank(), len(stages), group.size())}
        for name, layer in (pair for layers in self._own.values() for pair in layers):
            self.add_module(name, layer)
        self._ties = Ties(stages, self._group)
        self._replica: list[DistributedDataParallel] = []  # in a list, or it would be a child
        layers = ModuleList(self.children())
        if not any(parameter.requires_grad for parameter in self.parameters()):
            layers.placeholder = self._add_placeholder(next(model.parameters(), empty(0)))
        if self._data_group is not None:
            self._replica.append(
                fully_shard(layers, data_group) if shard else DistributedDataParallel(layers, process_group=data_group)
            )

    def _add_placeholder(self, like: Tensor) -> Parameter:
        """An optimizer needs a parameter, and gradient clipping learns of the other stages from one."""
        self._placeholder = Parameter(like.new_empty(0))
        self._parameter_names["_placeholder"] = False
        add_split(self._placeholder, make_split(STAGES, self._group))
        return self._placeholder

    @property
    def is_first(self) -> bool:
        return 0 in self._own

    @property
    def is_last(self) -> bool:
        return self._stage_count - 1 in self._own

    def _agree(self, inputs: Any, targets: Any, trains: bool) -> tuple[int, int]:
        """(samples, micro-batches). Faults are shared, so that every stage raises."""
        own = [batch_size(inputs) if self.is_first else -2, batch_size(targets) if self.is_last else -2]
        status = tensor([*own, trains and not self._allows_batch_norm and _measures_batches(self)])
        dist.all_reduce(status, dist.ReduceOp.MAX, self._group)
        samples, labelled, measures_batches = status.tolist()
        if measures_batches:
            raise ValueError(_BATCH_NORM)
        if samples < 1 or labelled not in (0, samples):
            found = ["differing numbers of" if size < 0 else size for size in (samples, labelled)]
            raise ValueError(
                "all tensors of a pipeline's inputs and targets must have one batch, along their first dimension; "
                f"got inputs with {found[0]} samples and targets with {found[1]} samples"
            )
        count = tensor(min(samples, self.microbatches))
        if self._replica and isinstance(self._replica[0], FullyShardedDataParallel):  # each pass is a collective
            dist.all_reduce(count, dist.ReduceOp.MIN, self._data_group)
        return samples, int(count)

    def _run(self, inputs: Any, samples: int, count: int, finish: Callable[[Any, int], Any], trains: bool) -> None:
        actions = make_schedule(self.schedule, self._group.size(), count, self._chunks, trains)[self._group.rank()]
        parts = cut(inputs, samples, count) if self.is_first else []
        Execution(self._own, self._stage_count, self._group, parts, finish).run(actions)

    def _from_last_stage(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, self._group.ranks[-1], self._group)
        return box[0]

    def _over_replicas(self, figure: float) -> float:
        total = tensor(figure, dtype=dtypes.float64)
        if self._data_group is not None:
            dist.all_reduce(total, group=self._data_group)
        return total.item()

    def _weights(self, loss_fn: Any, targets: list[Any], sizes: list[range], count: Any, reduction: str) -> list[float]:
        """What each micro-batch's loss counts for in the loss of the global batch."""
        has_samples = self._loader is None or self._loader.count > 0
        if reduction == "sum":
            return [float(has_samples)] * len(targets)
        items = [
            float(count(part) if count else items_averaged(loss_fn, part, len(run))) * has_samples
            for part, run in zip(targets, sizes)
        ]
        total = self._over_replicas(sum(items))
        return [own / total if own else 0.0 for own in items]

    @enable_grad()
    def step(
        self,
        inputs: Any,
        targets: Any,
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        reduction: str | None = None,
        count: Callable[[Any], Any] | None = None,
    ) -> Tensor:
        """Add the gradients of `loss_fn(model(inputs), targets)` over the global batch, and return that loss.

        Only the first stage needs `inputs`, and only the last `targets`. The loss must be a "mean" or a "sum";
        `reduction` says which, if a loss module or a `partial` does not. A mean is taken to be over the samples or,
        with integer targets, over those that are not ignored. For any other, `count(targets)` counts its terms.
        """
        reduction = reduction or loss_option(loss_fn, "reduction", "mean")
        if reduction not in ("mean", "batchmean", "sum"):
            raise ValueError(f"a pipeline's loss must be a 'mean' or a 'sum', but its reduction is {reduction!r}")
        check_not_read_ahead(self._loader)
        samples, microbatches = self._agree(inputs, targets, trains=True)
        replicas = 1 if self._data_group is None else dist.get_world_size(self._data_group)
        parts = cut(targets, samples, microbatches) if self.is_last else []
        weights = self._weights(loss_fn, parts, even_shares(samples, microbatches), count, reduction) if parts else []
        losses: list[Tensor] = []

        def weighted_loss(output: Any, number: int) -> Tensor:
            if weights[number]:
                loss = loss_fn(output, parts[number]) * weights[number]
            else:  # a mean over nothing is NaN, which no weight would cancel
                loss = cat([part.flatten()[:0] for part in tensors_in(output) if part.is_floating_point()]).sum()
            losses.append(loss.detach())
            return loss * replicas  # the replicas' gradients are averaged

        reducers: list[Any] = [replica._reducer for replica in self._replica]
        for reducer in reducers:
            reducer.synchronises = False
            reducer.follow_parameters()
        self._ties.before_step()
        self._run(inputs, samples, microbatches, weighted_loss, trains=True)
        for reducer in reducers:
            reducer.average()
        self._ties.sum_gradients()
        total = losses[0].new_tensor(self._over_replicas(sum(map(float, losses)))) if self.is_last else None
        return self._from_last_stage(total)

    @no_grad()
    def forward(self, inputs: Any) -> Any:
        """The model's output, on every stage and without a graph. To train, call `step`."""
        outputs: list[Any] = []
        self._run(inputs, *self._agree(inputs, None, trains=False), lambda output, _: outputs.append(output), False)
        return self._from_last_stage(join(outputs) if outputs else None)

    def _with_other_stages(self, state: dict[str, Any]) -> dict[str, Any]:
        states: list[Any] = [None] * self._group.size()
        dist.all_gather_object(states, dict(state), self._group)
        merged = {key: value for other in states for key, value in other.items()}
        return OrderedDict((key, merged[key]) for key in self._serial_keys)
