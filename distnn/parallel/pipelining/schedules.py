"""Pipeline schedules as data, and a simulator that checks and draws them without starting a process.

Stage `s` lives on rank `s % ranks`. Sending never waits, so a schedule that the simulator finishes cannot deadlock.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# A whole backward pass; or its two halves, the gradient of the stage's input and those of its weights.
FORWARD, BACKWARD, INPUT, WEIGHTS = "F", "B", "I", "W"
_DURATIONS = {FORWARD: 1, BACKWARD: 2, INPUT: 1, WEIGHTS: 1}
NAMES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


class Action(NamedTuple):
    kind: str
    stage: int
    microbatch: int


Schedule = Sequence[Sequence[Action]]  # for each rank, its actions in order


def _prerequisite(action: Action, stages: int) -> Action | None:
    kind, stage, microbatch = action
    if kind == FORWARD:
        return Action(FORWARD, stage - 1, microbatch) if stage else None
    if kind == WEIGHTS:
        return Action(INPUT, stage, microbatch)
    return Action(kind, stage + 1, microbatch) if stage + 1 < stages else Action(FORWARD, stage, microbatch)


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"the schedule must be one of {', '.join(map(repr, NAMES))}, not {name!r}")


@functools.lru_cache(64)
def make_schedule(name: str, ranks: int, microbatches: int, chunks: int = 1, trains: bool = True) -> Schedule:
    """Each rank, when it is free, takes the most urgent action that is ready and fits in its memory limit."""
    check_name(name)
    stages = ranks * chunks
    kinds = [FORWARD] if not trains else [FORWARD, INPUT, WEIGHTS] if name == "zero-bubble" else [FORWARD, BACKWARD]
    begun = {(kind, stage): 0 for kind in kinds for stage in range(stages)}
    ends: dict[Action | None, int] = {None: 0}

    def fits(stage: int) -> bool:
        """Whether the stage may keep the activations of one more micro-batch."""
        if name == "gpipe" or not trains:
            return True
        awaiting, kept = (begun[FORWARD, stage] - begun[kind, stage] for kind in (kinds[1], kinds[-1]))
        # One more than 1F1B needs is what lets the other two schedules reach their least idle time.
        return awaiting < stages - stage + (name == "interleaved") and kept <= stages

    def ready(rank: int, now: int) -> Iterator[Action]:
        for stage in range(rank, stages, ranks):
            for kind in kinds:
                action = Action(kind, stage, begun[kind, stage])
                is_due = action.microbatch < microbatches and ends.get(_prerequisite(action, stages), now + 1) <= now
                if is_due and (kind != FORWARD or fits(stage)):
                    yield action

    def urgency(action: Action) -> tuple[int, ...]:
        order = (FORWARD, BACKWARD) if name in ("gpipe", "interleaved") else (BACKWARD, INPUT, FORWARD, WEIGHTS)
        depth = action.stage if action.kind == FORWARD else -action.stage
        return order.index(action.kind), action.microbatch // ranks, depth

    schedule: list[list[Action]] = [[] for _ in range(ranks)]
    free_at, now = [0] * ranks, 0
    while len(ends) <= len(begun) * microbatches:
        for rank in range(ranks):
            if free_at[rank] <= now and (action := min(ready(rank, now), key=urgency, default=None)):
                schedule[rank].append(action)
                begun[action.kind, action.stage] += 1
                free_at[rank] = ends[action] = now + _DURATIONS[action.kind]
        now += 1
    return tuple(map(tuple, schedule))


class Simulation(NamedTuple):
    starts: list[list[tuple[int, Action]]]  # for each rank
    length: int
    idle_share: float
    most_kept: int  # activations of one stage and micro-batch that any rank holds at once

    def __str__(self) -> str:
        """A row a rank, with a letter a time step: capitals are forward passes, `w` is a weights' pass."""
        rows = []
        for rank, starts in enumerate(self.starts):
            cells = ["."] * self.length
            for start, (kind, _, microbatch) in starts:
                letter = chr(ord("a") + microbatch % 26)
                mark = letter.upper() if kind == FORWARD else "w" if kind == WEIGHTS else letter
                cells[start : start + _DURATIONS[kind]] = mark * _DURATIONS[kind]
            rows.append(f"rank {rank}  {''.join(cells)}")
        return "\n".join([*rows, f"idle {self.idle_share:.0%}, at most {self.most_kept} activations kept"])


def simulate(schedule: Schedule) -> Simulation:
    """With a backward pass twice as long as a forward one, and instant messages. Raises ValueError on a deadlock."""
    stages = 1 + max(action.stage for actions in schedule for action in actions)
    starts: list[list[tuple[int, Action]]] = [[] for _ in schedule]
    ends: dict[Action | None, int] = {None: 0}
    while waiting := {
        rank: actions[len(starts[rank])] for rank, actions in enumerate(schedule) if len(starts[rank]) < len(actions)
    }:
        runnable = {rank: action for rank, action in waiting.items() if _prerequisite(action, stages) in ends}
        if not runnable:
            raise ValueError(f"the schedule deadlocks, with the ranks waiting to run {waiting}")
        for rank, action in runnable.items():
            start = max(ends[_prerequisite(action, stages)], ends[starts[rank][-1][1]] if starts[rank] else 0)
            starts[rank].append((start, action))
            ends[action] = start + _DURATIONS[action.kind]
    length, busy = max(ends.values()), sum(_DURATIONS[action.kind] for actions in schedule for action in actions)
    change = {FORWARD: 1, BACKWARD: -1, INPUT: 0, WEIGHTS: -1}
    kept = max(max(itertools.accumulate(change[action.kind] for action in actions)) for actions in schedule)
    return Simulation(starts, length, 1 - busy / (length * len(schedule)), kept)
