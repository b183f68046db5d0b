"""`profile` and `record_function`."""

import contextlib
import enum
import json
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self

from distnn import distributed
from distnn.distributed.environment import Place
from distnn.distributed.world import current_job
from distnn.profiler.events import Event, EventList
from distnn.profiler.recorder import Recorder
from distnn.profiler.schedules import ProfilerAction
from distnn.profiler.traces import trace_entries, write_trace

_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)
_running: "profile | None" = None


class ProfilerActivity(enum.Enum):
    CPU = 0
    XPU = 1
    CUDA = 2


def supported_activities() -> set[ProfilerActivity]:
    return {ProfilerActivity.CPU}


class profile:
    """Records the ops, backward nodes, optimizer steps, data loading and collectives of the calling thread.

    With a `schedule`, call `step()` after each training step; `on_trace_ready(profiler)` follows each cycle.
    The events are those of the latest cycle or, with `acc_events`, of all.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
    ) -> None:
        self.activities = supported_activities() if activities is None else set(activities)
        if self.activities != supported_activities():
            warnings.warn(f"the profiler times the CPU alone, but was asked for {self.activities}", stacklevel=2)
        self.schedule, self.on_trace_ready, self.acc_events = schedule, on_trace_ready, acc_events
        self.step_num, self.current_action = 0, ProfilerAction.NONE
        self._options = {
            "shapes": record_shapes,
            "memory": profile_memory,
            "flops": with_flops,
            "stacks": with_stack,
            "modules": with_modules,
        }
        self._recorder: Recorder | None = None
        self._step_range: Event | None = None
        self._events: EventList | None = None
        self._metadata: dict[str, Any] = {}
        self._place = Place()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        # After an error the handler is left out: it may hold a collective that the other ranks never reach.
        self._finish(hands_over=kind is None)

    def start(self) -> None:
        global _running
        if _running is not None:
            raise RuntimeError("a profiler is already running; only one can at a time")
        self._events = EventList() if self._events is None else self._events
        self._begin_step()
        _running = self

    def stop(self) -> None:
        self._finish(hands_over=True)

    def step(self) -> None:
        """The next step begins."""
        if _running is not self:
            raise RuntimeError("step() needs a running profiler: call it inside `with profile(...)`")
        if self._recorder and self._step_range:
            self._recorder.close(self._step_range)
        self.step_num += 1
        if self.current_action is ProfilerAction.RECORD_AND_SAVE or self._action() not in _RECORDING:
            self._end_cycle(hands_over=True)
        self._begin_step()

    def _action(self) -> ProfilerAction:
        return self.schedule(self.step_num) if self.schedule else ProfilerAction.RECORD

    def _begin_step(self) -> None:
        self.current_action = self._action()
        if self.current_action in _RECORDING:
            if self._recorder is None:
                self._recorder = Recorder(**self._options)
                self._note_place()
                self._recorder.start()
            if self.schedule:
                self._step_range = self._recorder.open(f"ProfilerStep#{self.step_num}", "range")

    def _note_place(self) -> None:
        """It is kept, since a trace may be exported after the group is gone."""
        if distributed.is_initialized():
            self._place = current_job().place

    def _end_cycle(self, hands_over: bool) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            events = recorder.stop()
            self._events = EventList([*self.events(), *events] if self.acc_events else events)
            self._note_place()
            if self.on_trace_ready and hands_over:
                self.on_trace_ready(self)

    def _finish(self, hands_over: bool) -> None:
        global _running
        if _running is self:
            _running = None
            self._end_cycle(hands_over)

    def events(self) -> EventList:
        if self._events is None or (self._recorder and not self._events):
            raise RuntimeError("the profiler has no events yet: read them after its `with`, or in on_trace_ready")
        return self._events

    def key_averages(self, group_by_input_shape: bool = False, group_by_stack_n: int = 0) -> EventList:
        return self.events().key_averages(group_by_input_shape, group_by_stack_n)

    def add_metadata(self, key: str, value: str) -> None:
        """An entry at the top of the trace."""
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        self._metadata[key] = json.loads(value)

    def export_chrome_trace(self, path: str | os.PathLike[str], group: distributed.ProcessGroup | None = None) -> None:
        """Ranks that export to one file all appear in it. A path that ends in ".gz" is compressed.

        For hosts that share no file system, pass a `group`: all its ranks must then call, and the first one writes.
        """
        entries = trace_entries(self.events(), self._place.rank)
        if group is not None:
            parts: Any = [None] * group.size() if group.rank() == 0 else None
            distributed.gather_object(entries, parts, group=group, group_dst=0)
            if parts is None:
                return
            entries = [entry for part in parts for entry in part]
        write_trace(path, entries, self._place, self._metadata)


class record_function(contextlib.ContextDecorator):
    """Names a block or a function in the profile."""

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args
        self._opened: list[tuple[Recorder, Event] | None] = []

    def _recreate_cm(self) -> "record_function":
        return record_function(self.name, self.args)  # a decorated function may run on several threads

    def __enter__(self) -> Self:
        recorder = _running._recorder if _running else None
        if recorder and recorder.thread == threading.get_native_id():
            self._opened.append((recorder, recorder.open(self.name, "range")))
        else:
            self._opened.append(None)
        return self

    def __exit__(self, *error: object) -> None:
        if opened := self._opened.pop():
            recorder, event = opened
            recorder.close(event)


def _forget_in_child() -> None:
    """A loader's worker would otherwise stay slowed down, and collect events that nobody reads."""
    if _running:
        _running._finish(hands_over=False)


os.register_at_fork(after_in_child=_forget_in_child)
