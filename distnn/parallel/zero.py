"""An optimizer whose state is shared out among the ranks (ZeRO-1)."""

from collections.abc import Callable
from typing import Any

from distnn import distributed as dist
from distnn.core.tensor import Tensor
from distnn.optim import LBFGS, Optimizer
from distnn.optim.optimizer import Group, Params
from distnn.parallel.replicas import broadcast_all, check_replicated

__all__ = ["ZeroRedundancyOptimizer"]


class ZeroRedundancyOptimizer(Optimizer):
    """Each rank keeps `optimizer_class`'s state for, and updates, some of the parameters, then sends them to the rest.

    Gradients must be equal on all ranks, as `DistributedDataParallel` leaves them. `state` holds this rank's only.
    """

    def __init__(
        self,
        params: Params,
        optimizer_class: Callable[..., Optimizer],
        process_group: dist.ProcessGroup | None = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if overlap_with_ddp:
            raise NotImplementedError("overlap_with_ddp=True is not supported")
        self.process_group, self.rank = process_group, dist.get_rank(process_group)
        self._owned: list[list[Tensor]] = [[] for _ in range(dist.get_world_size(process_group))]
        self._consolidated: dict[str, Any] | None = None
        self.optim: Any = None
        super().__init__(params, defaults)
        self.optim = optimizer_class([self._share_out(group) for group in self.param_groups], **defaults)
        if isinstance(self.optim, LBFGS):
            raise ValueError(
                f"{type(self.optim).__name__} needs all parameters at once, so its state cannot be shared out"
            )
        self.defaults, self.state = self.optim.defaults, self.optim.state
        _copy_settings(self.optim.param_groups, self.param_groups)

    def _share_out(self, group: Group) -> Group:
        """Largest first, each parameter goes to the rank that has least. Returns this rank's part of the group."""
        check_replicated(group["params"], self.process_group, type(self).__name__)
        loads = [sum(parameter.numel() for parameter in owned) for owned in self._owned]
        for parameter in sorted(group["params"], key=Tensor.numel, reverse=True):
            rank = loads.index(min(loads))
            self._owned[rank].append(parameter)
            loads[rank] += parameter.numel()
        own = set(self._owned[self.rank])
        return _settings(group) | {"params": [parameter for parameter in group["params"] if parameter in own]}

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self.optim is not None:
            self.optim.add_param_group(self._share_out(self.param_groups[-1]))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        _copy_settings(self.param_groups, self.optim.param_groups)
        loss, self._consolidated = self.optim.step(closure), None
        for rank, owned in enumerate(self._owned):
            broadcast_all(owned, rank, self.process_group)
            for parameter in owned:
                parameter._storage.version += 1
        _copy_settings(self.optim.param_groups, self.param_groups)
        return loss

    def consolidate_state_dict(self, to: int = 0) -> None:
        """On all ranks: collect the whole state on the group's rank `to`, for its `state_dict`."""
        own, parts = super().state_dict(), [None] * len(self._owned) if self.rank == to else None
        dist.gather_object(own["state"], parts, dist.get_global_rank(self.process_group, to), self.process_group)
        if parts is not None:
            state = {number: entry for part in parts for number, entry in part.items()}  # type: ignore[attr-defined]
            self._consolidated = own | {"state": dict(sorted(state.items()))}

    def state_dict(self) -> dict[str, Any]:
        """What `optimizer_class` over all parameters would give."""
        if self._consolidated is None:
            raise RuntimeError(
                "the state is not consolidated on this rank; call consolidate_state_dict(to=rank) on all ranks first"
            )
        return self._consolidated

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of all parameters, and keeps this rank's part."""
        sizes = [
            [len(group["params"]) for group in groups] for groups in (state_dict["param_groups"], self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the loaded parameter groups have sizes {sizes[0]}, but the optimizer's have {sizes[1]}")
        own, groups = set(self._owned[self.rank]), []
        for saved, group in zip(state_dict["param_groups"], self.param_groups):
            numbers = [number for number, parameter in zip(saved["params"], group["params"]) if parameter in own]
            groups.append(_settings(saved) | {"params": numbers})
        state = {
            number: state_dict["state"][number]
            for group in groups
            for number in group["params"]
            if number in state_dict["state"]
        }
        self.optim.load_state_dict({"state": state, "param_groups": groups})
        self.state, self._consolidated = self.optim.state, None
        _copy_settings(self.optim.param_groups, self.param_groups)


def _settings(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _copy_settings(sources: list[Group], targets: list[Group]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update(_settings(source))
