"""Training on ranks that have different numbers of batches."""

import itertools
from collections.abc import Iterable

from distnn import distributed as dist
from distnn.core import dtypes
from distnn.nn import Module
from distnn.ops.creation import zeros
from distnn.optim import Optimizer
from distnn.parallel.reducer import Reducer
from distnn.parallel.replicas import broadcast_all


class Join:
    """A rank that runs out of batches answers the others' averagings with zeros until all have.

    Then the model, and the state of `optimizers`, is copied from a rank that took every step.
    """

    def __init__(
        self,
        module: Module,
        reducer: Reducer,
        optimizers: Iterable[Optimizer],
        divides_by_all: bool,
        refuses_uneven: bool,
    ) -> None:
        self._module, self._reducer, self._optimizers = module, reducer, list(optimizers)
        self._divides_by_all, self._refuses_uneven = divides_by_all, refuses_uneven
        self._ranks, self._last_present = dist.get_world_size(reducer.group), 0

    def roll_call(self, present: bool) -> tuple[int | None, float]:
        """(the first rank that still trains, if any; what to scale the average by)"""
        flags = zeros(self._ranks, dtype=dtypes.uint8)
        flags[dist.get_rank(self._reducer.group)] = present
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._reducer.group)
        training = [rank for rank, flag in enumerate(flags.tolist()) if flag]
        if not training:
            return None, 1
        if self._refuses_uneven and len(training) < self._ranks:
            done = sorted(set(range(self._ranks)) - set(training))
            raise RuntimeError(f"Ranks {done} exhausted their inputs while ranks {training} had more")
        self._last_present = training[0]
        return training[0], 1 if self._divides_by_all else self._ranks / len(training)

    def __enter__(self) -> None:
        self._reducer.join = self

    def __exit__(self, error: type | None, *details: object) -> None:
        self._reducer.join = None
        if error is not None:
            return
        while (source := self.roll_call(present=False)[0]) is not None:
            self._reducer.shadow(source)
        group, source = self._reducer.group, self._last_present
        broadcast_all(itertools.chain(self._module.parameters(), self._module.buffers()), source, group)
        for optimizer in self._optimizers:
            state = [optimizer.state_dict()]
            dist.broadcast_object_list(state, dist.get_global_rank(group, source), group)
            optimizer.load_state_dict(state[0])
