"""Averages of a model's weights over training: stochastic weight averaging, and exponential moving averages."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distnn.autograd import no_grad
from distnn.core.tensor import Tensor
from distnn.nn.modules.batchnorm import _BatchNorm
from distnn.nn.modules.module import Module
from distnn.ops.creation import tensor
from distnn.ops.tensor_lists import update_each
from distnn.optim.lr_scheduler.base import LRScheduler, anneal, check_choice, check_count, for_each_group
from distnn.optim.optimizer import Group, Optimizer

Average = Callable[[Tensor, Tensor, Any], Tensor]  # (average, newest value, how many the average holds)
MultiAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]  # the same for lists, in place


def _toward(newest: Any, share: Any, average: Any) -> Any:
    return average + share * (newest - average)


class _Averager:
    """Gives the newest value the share `1 - decay` or, without a decay, the same as every other. It can be pickled."""

    def __init__(self, decay: float | None = None) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise ValueError(f"decay must be in [0, 1], but got {decay}")
        self._decay = decay

    @no_grad()
    def one(self, average: Tensor, newest: Tensor, count: Any) -> Tensor:
        if self._decay is None:
            return average + (newest - average) / (count + 1)
        return self._decay * average + (1 - self._decay) * newest

    @no_grad()
    def many(self, averages: Sequence[Tensor], newest: Sequence[Tensor], count: Any) -> None:
        if averages[0].is_floating_point():
            share = 1 / (float(count) + 1) if self._decay is None else 1 - self._decay
            update_each(_toward, [averages], [newest], [share])
        else:
            for average, value in zip(averages, newest, strict=True):
                average.copy_(self.one(average, value, count))


def get_swa_avg_fn() -> Average:
    return _Averager().one


def get_swa_multi_avg_fn() -> MultiAverage:
    return _Averager().many


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    return _Averager(decay).one


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    return _Averager(decay).many


def _paired(own: Iterable[Tensor], given: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    own, given = list(own), list(given)
    if len(own) != len(given):
        raise ValueError(f"the averaged model has {len(own)} tensors where the given one has {len(given)}")
    return [
        (mine, other if other._device is mine._device else other.to(mine._device)) for mine, other in zip(own, given)
    ]


class AveragedModel(Module):
    """A copy of `model` that holds the average of the weights given to `update_parameters`.

    Buffers are averaged too if `use_buffers`, and otherwise copied.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("Only one of avg_fn and multi_avg_fn should be provided")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        parameters = _paired(self.module.parameters(), model.parameters())
        buffers = _paired(self.module.buffers(), model.buffers())
        if self.use_buffers:
            parameters, buffers = parameters + buffers, []
        if self.n_averaged:
            self._average(parameters)
        for own, given in buffers if self.n_averaged else parameters + buffers:
            own.copy_(given)
        self.n_averaged += 1

    def _average(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if self.avg_fn is not None:
            for own, given in pairs:
                own.copy_(self.avg_fn(own, given, self.n_averaged.to(own.device)))
            return
        kinds = defaultdict(list)
        for own, given in pairs:
            kinds[id(own._device), own._array.dtype].append((own, given))
        for alike in kinds.values():
            averages, newest = map(list, zip(*alike))
            (self.multi_avg_fn or get_swa_multi_avg_fn())(averages, newest, self.n_averaged.to(averages[0].device))


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Measure the batch norms' running statistics afresh. A batch is the input, or a sequence that starts with it."""
    momenta = {module: module.momentum for module in model.modules() if isinstance(module, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    model.train()
    try:
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None  # every batch counts the same
        for batch in loader:
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Anneals the rate to `swa_lr` in `anneal_epochs` epochs, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | list[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        check_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        check_count("anneal_epochs", anneal_epochs, least=0)
        for rate, group in zip(for_each_group(optimizer, "swa_lr", swa_lr), optimizer.param_groups):
            group["swa_lr"] = rate
        self._anneal_strategy, self.anneal_epochs = anneal_strategy, anneal_epochs
        super().__init__(optimizer, last_epoch)

    def _distance_left(self, step: int) -> float:
        return anneal(self._anneal_strategy, 1, 0, max(step, 0) / self.anneal_epochs)

    def _rate(self, number: int, group: Group) -> Any:
        step, target = self._step_count - 1, group["swa_lr"]
        if step >= self.anneal_epochs:
            return target
        return target + (group["lr"] - target) * self._distance_left(step) / self._distance_left(step - 1)
