"""Saving and restoring a run, on all ranks together."""

import functools
import operator
import os
import secrets
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distnn import distributed as dist
from distnn.checkpointing import folder as disk
from distnn.checkpointing import random_states
from distnn.checkpointing.pieces import Pieces, Saved, share_out
from distnn.checkpointing.preemption import EXIT_STATUS, Preemption
from distnn.checkpointing.states import States
from distnn.ops.creation import tensor
from distnn.serialization import UnreadableFileError, load, save
from distnn_launcher import protocol

_HINT = "in a Checkpointer, whose methods all ranks must call at the same steps"


def _whole_number(name: str, value: Any, least: int) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, but got {number}")
    return number


class Checkpointer:
    """Keeps the newest `keep` checkpoints of a run in `directory`, which all ranks must share.

        checkpoints = Checkpointer("run/", model=model, optimizer=optimizer, loader=loader, every=500)
        step = checkpoints.restore()
        for batch in loader:
            ...
            step += 1
            checkpoints.step(step)

    Every other keyword names an object with `state_dict` and `load_state_dict`. The default random generators are saved
    too. All ranks of `group` must make the same calls; an error on one of them is raised on all.

    After SIGTERM, the next `step` or `save` saves and exits with status 143. If that takes over `grace_period` seconds,
    the process ends without it; 0 leaves SIGTERM alone. The default is `distnn launch --grace-period`'s.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        every: int | None = None,
        grace_period: float | None = None,
        group: dist.ProcessGroup | None = None,
        **objects: Any,
    ) -> None:
        self.directory, self._group = Path(directory).absolute(), group
        self.keep = None if keep is None else _whole_number("keep", keep, 1)
        self.every = None if every is None else _whole_number("every", every, 1)
        self._objects = {name: each for name, each in objects.items() if each is not None}
        for name, each in self._objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                hint = "; a DistributedLoader has them" if hasattr(each, "dataset") else ""
                raise TypeError(f"{name} is a {type(each).__name__}, which lacks state_dict or load_state_dict{hint}")
        if grace_period is None:
            grace_period = float(os.environ.get(protocol.GRACE_PERIOD, protocol.DEFAULT_GRACE_PERIOD))
        if not 0 <= grace_period <= 1e9:
            raise ValueError(f"grace_period must be a number of seconds, but got {grace_period}")
        self._preemption = Preemption(grace_period)
        self._damaged: set[int] = set()

    def step(self, step: int) -> None:
        """Call after each training step. It saves at multiples of `every`, and when any rank has had SIGTERM."""
        if (self.every and step % self.every == 0) or self._is_preempted():
            self.save(step)

    def save(self, step: int) -> Path:
        """Returns the checkpoint's folder, once it is on the disk. If it raises, earlier checkpoints are intact."""
        step, pieces, records = _whole_number("step", step, 0), Pieces(), {}
        folder = disk.folder_for(self.directory, step)

        def prepare() -> Any:
            records.update(States(self._objects).capture(pieces))
            if self._rank == 0:
                self._make_room(folder)
            return step, secrets.token_hex(4), pieces.inventory

        try:
            steps, tokens, inventories = zip(*self._together(prepare))
            if len(set(steps)) > 1:
                raise RuntimeError(f"all ranks must save the same step, but their steps are {list(steps)}")
            index = share_out(list(inventories))
            path = disk.file_for(folder, self._rank, tokens[0])
            files = self._together(lambda: _write(path, pieces.written_by(self._rank, index), records))
            self._on_first(lambda: disk.commit(folder, {"step": step, "files": files, "tensors": index}))
        except Exception:
            if self._rank == 0:
                disk.remove_unlisted(folder)
            raise
        self._damaged.discard(step)
        self._on_first(lambda: self._prune(step))
        if self._is_preempted():
            if self._rank == 0:
                print(f"distnn: stopping for SIGTERM; saved {folder}", file=sys.stderr)
            self._preemption.is_requested = False
            raise SystemExit(EXIT_STATUS)
        return folder

    def restore(self, step: int | None = None) -> int:
        """Load the newest intact checkpoint, or that of `step`, and return its step; 0 if there is none yet.

        A damaged one is passed over with a warning. If all are damaged, that is an error, not a fresh start.
        """
        steps = self._on_first(self._committed_steps)
        faults: list[str] = []
        if step is not None and step not in steps:
            raise RuntimeError(f"{self.directory} has no checkpoint of step {step}; it has steps {steps}")
        for candidate in steps if step is None else [operator.index(step)]:
            folder = disk.folder_for(self.directory, candidate)
            fault = next(filter(None, self._together(functools.partial(self._fault_in, folder))), None)
            if fault is None:
                self._load(folder)
                if faults and self._rank == 0:
                    warnings.warn(f"{'; '.join(faults)}. Restored step {candidate} instead.", RuntimeWarning, 2)
                return candidate
            faults.append(f"checkpoint {folder} is damaged: {fault}")
            self._damaged.add(candidate)
        if faults:
            raise RuntimeError(f"there is no intact checkpoint to restore: {'; '.join(faults)}")
        return 0

    def close(self) -> None:
        """Let SIGTERM end the process at once again, as it does when the Checkpointer is gone."""
        self._preemption.close()

    @property
    def _rank(self) -> int:
        return dist.get_rank(self._group) if dist.is_initialized() else 0

    @property
    def _ranks(self) -> int:
        return dist.get_world_size(self._group) if dist.is_initialized() else 1

    def _is_preempted(self) -> bool:
        if self._ranks == 1:
            return self._preemption.is_requested
        requests = tensor(int(self._preemption.is_requested))
        with dist.hint(_HINT):
            dist.all_reduce(requests, group=self._group)
        return bool(requests)

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If the work fails on any rank, all of them raise."""
        if self._ranks == 1:
            return [work()]
        result = failure = own_error = None
        try:
            result = work()
        except dist.DistError:
            raise
        except Exception as error:
            own_error, failure = error, (getattr(error, "errno", None), getattr(error, "strerror", None) or str(error))
        outcomes: list[Any] = [None] * self._ranks
        with dist.hint(_HINT):
            dist.all_gather_object(outcomes, (result, failure), self._group)
        if own_error is not None:
            raise own_error
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                number, text = failure[0], f"checkpointing failed on rank {rank}: {failure[1]}"
                raise RuntimeError(text) if number is None else OSError(number, text)
        return [result for result, _ in outcomes]

    def _on_first(self, work: Callable[[], Any]) -> Any:
        return self._together(lambda: work() if self._rank == 0 else None)[0]

    def _committed_steps(self) -> list[int]:
        steps = []
        for step in disk.steps_in(self.directory):
            if disk.is_committed(folder := disk.folder_for(self.directory, step)):
                steps.append(step)
            elif not steps:
                warnings.warn(f"passing over {folder}, which has no manifest: its save never ended", RuntimeWarning, 2)
        return steps

    def _make_room(self, folder: Path) -> None:
        if folder.is_symlink():
            raise RuntimeError(f"{folder} is a link, and saving there would replace {folder.resolve()}")
        for step in disk.steps_in(self.directory):
            if not disk.is_committed(unfinished := disk.folder_for(self.directory, step)):
                disk.remove_unlisted(unfinished)
        folder.mkdir(parents=True, exist_ok=True)

    def _prune(self, newest: int) -> None:
        disk.remove_unlisted(disk.folder_for(self.directory, newest))
        steps = [
            step for step in disk.steps_in(self.directory) if disk.is_committed(disk.folder_for(self.directory, step))
        ]
        if later := [step for step in steps if step > newest and step not in self._damaged]:
            text = (
                f"{self.directory} holds step {later[0]} of an earlier run, which restore() will prefer to this run's"
            )
            warnings.warn(text, RuntimeWarning, 2)
        if self.keep is not None:
            kept = [step for step in steps if step <= newest and step not in self._damaged][: self.keep]
            for step in steps:
                if step < kept[-1]:
                    disk.remove(disk.folder_for(self.directory, step))

    def _fault_in(self, folder: Path) -> str | None:
        """The ranks share out the checking of the files."""
        try:
            for entry in disk.read_manifest(folder)["files"][self._rank :: self._ranks]:
                disk.check_file(folder, entry)
        except disk.DamagedCheckpointError as error:
            return str(error)
        return None

    def _load(self, folder: Path) -> None:
        """No object changes until every rank has found all that it needs."""
        saved, states = Saved(folder, disk.read_manifest(folder), self._rank, self._ranks), States(self._objects)
        keys, fingerprints = zip(*self._together(lambda: (states.model_keys(), random_states.fingerprints())))
        assembled: dict[str, Any] = {}

        def assemble() -> None:
            try:
                assembled.update(states.assemble(saved))
                states.check_nothing_is_left(saved, set().union(*keys))
            except RuntimeError as error:
                raise RuntimeError(f"cannot restore {folder}: {error}") from None

        def adopt() -> None:
            for name, state in assembled.items():
                self._objects[name].load_state_dict(state)
            random_states.restore(saved, self._rank, list(fingerprints))

        self._together(assemble)
        self._together(adopt)


def _write(path: Path, pieces: dict[str, Any], records: dict[str, Any]) -> dict[str, Any]:
    """Returns the file's entry in the manifest."""
    if not path.parent.is_dir():
        raise RuntimeError(f"{path.parent}, which rank 0 has made, is not here: all ranks must share this folder")
    save({"pieces": pieces, "records": records, "random": random_states.capture()}, path)
    try:
        load(path, "cpu", mmap=True)
    except UnreadableFileError as error:
        raise TypeError(f"this state could not be restored, so it is not saved: {error}") from None
    disk.flush(path)
    return disk.describe_file(path)
