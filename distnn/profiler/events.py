"""What the profiler records, its totals by name, and tables of both. Times are in microseconds, as in PyTorch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Event:
    name: str
    category: str  # "op", "backward", "collective", "optimizer", "data", "module" or "range"
    thread: int
    cpu_parent: "Event | None"
    is_async: bool = False
    start_ns: int = 0
    end_ns: int = 0
    cpu_children: list["Event"] = dataclasses.field(default_factory=list)
    input_shapes: list[list[int]] = dataclasses.field(default_factory=list)
    stack: Sequence[str] = ()
    self_cpu_memory_usage: int = 0  # the bytes of the new tensors that it returned
    flops: int = 0
    count: int = 1

    @property
    def key(self) -> str:
        return self.name

    @property
    def cpu_time_total(self) -> float:
        return (self.end_ns - self.start_ns) / 1000

    cpu_time = cpu_time_total

    @property
    def self_cpu_time_total(self) -> float:
        """Zero for a collective in the background, so that these times add up to the thread's."""
        inner = sum(child.end_ns - max(child.start_ns, self.start_ns) for child in self.cpu_children)
        return 0 if self.is_async else max(self.end_ns - self.start_ns - inner, 0) / 1000

    @property
    def cpu_memory_usage(self) -> int:
        return sum(event.self_cpu_memory_usage for event in self.walk())

    def walk(self) -> Iterator["Event"]:
        yield self
        for child in self.cpu_children:
            yield from child.walk()

    def __repr__(self) -> str:
        return f"<Event {self.name}: {_duration(self.cpu_time_total)}>"


@dataclasses.dataclass
class Average:
    """The totals of the events with one key."""

    key: str
    input_shapes: Sequence[list[int]] = ()
    stack: Sequence[str] = ()
    count: int = 0
    cpu_time_total: float = 0
    self_cpu_time_total: float = 0
    cpu_memory_usage: int = 0
    self_cpu_memory_usage: int = 0
    flops: int = 0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / max(self.count, 1)

    def add(self, other: "Event | Average") -> None:
        for name in _TOTALS:
            setattr(self, name, getattr(self, name) + getattr(other, name))


_TOTALS = ("count", "cpu_time_total", "self_cpu_time_total", "cpu_memory_usage", "self_cpu_memory_usage", "flops")


def _duration(microseconds: float) -> str:
    unit, scale = ("s", 1e6) if microseconds >= 1e6 else ("ms", 1e3) if microseconds >= 1e3 else ("us", 1)
    return f"{microseconds / scale:.3f}{unit}"


def _size(count: int) -> str:
    for unit, scale in (("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count} B"


class EventList(list[Any]):
    """Events, or their averages."""

    @property
    def self_cpu_time_total(self) -> float:
        return sum(row.self_cpu_time_total for row in self)

    def key_averages(self, group_by_input_shapes: bool = False, group_by_stack_n: int = 0) -> "EventList":
        averages: dict[str, Average] = {}
        for event in self:
            key = "ProfilerStep*" if event.key.startswith("ProfilerStep#") else event.key
            traits = key, event.input_shapes if group_by_input_shapes else (), event.stack[:group_by_stack_n]
            averages.setdefault(repr(traits), Average(*traits)).add(event)
        return EventList(averages.values())

    def total_average(self) -> Average:
        total = Average("Total")
        for row in self:
            total.add(row)
        return total

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_src_column_width: int | None = 75,
        max_name_column_width: int | None = 55,
        max_shapes_column_width: int | None = 80,
        header: str | None = None,
        top_level_events_only: bool = False,
    ) -> str:
        """`sort_by` names a figure, such as "self_cpu_time_total"; the largest come first. -1 rows are all."""
        if sort_by not in (None, "cpu_time", *_TOTALS):
            raise AttributeError(f"sort_by can be {['cpu_time', *_TOTALS]}, but is {sort_by!r}")
        if not self:
            return ""
        rows = [row for row in self if not (top_level_events_only and getattr(row, "cpu_parent", None))]
        if sort_by:
            rows.sort(key=lambda row: getattr(row, sort_by), reverse=True)
        total = self.self_cpu_time_total or 1
        columns: dict[str, Callable[[Any], str]] = {
            "Name": lambda row: _shortened(row.key, max_name_column_width),
            "Self CPU %": lambda row: f"{row.self_cpu_time_total / total:.2%}",
            "Self CPU": lambda row: _duration(row.self_cpu_time_total),
            "CPU total %": lambda row: f"{row.cpu_time_total / total:.2%}",
            "CPU total": lambda row: _duration(row.cpu_time_total),
            "CPU time avg": lambda row: _duration(row.cpu_time),
        }
        if any(row.self_cpu_memory_usage for row in self):
            columns["CPU Mem"] = lambda row: _size(row.cpu_memory_usage)
            columns["Self CPU Mem"] = lambda row: _size(row.self_cpu_memory_usage)
        columns["# of Calls"] = lambda row: str(row.count)
        if any(row.input_shapes for row in self):
            columns["Input Shapes"] = lambda row: _shortened(str(row.input_shapes), max_shapes_column_width)
        if any(row.flops for row in self):
            columns["Total MFLOPs"] = lambda row: f"{row.flops / 1e6:.3f}" if row.flops else "--"
        if any(row.stack for row in self):  # the end of a path says most
            columns["Source Location"] = lambda row: "".join(row.stack[:1])[-(max_src_column_width or 0) :]

        cells = [[cell(row) for cell in columns.values()] for row in (rows if row_limit < 0 else rows[:row_limit])]
        widths = [max(12, *map(len, column)) for column in zip(columns, *cells)]
        rule = ["-" * width for width in widths]
        lines = ["  ".join(map(str.rjust, line, widths)) for line in (rule, columns, rule, *cells, rule)]
        footer = f"Self CPU time total: {_duration(self.self_cpu_time_total)}\n"
        return "\n".join([*([header] if header else []), *lines, footer])

    def __str__(self) -> str:
        return self.table()


def _shortened(text: str, width: int | None) -> str:
    return text if width is None or len(text) <= width else f"{text[: max(width - 3, 0)]}..."
