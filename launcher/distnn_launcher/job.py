"""Start a job's ranks, watch them, and end them all together."""

import math
import os
import signal
import time
from typing import Any

from distnn_launcher.mpiexec import MPIEXEC, MpiProcesses
from distnn_launcher.output import Output
from distnn_launcher.plan import Plan, rank_environment
from distnn_launcher.processes import CONTINUED, ERR, EXITED, OUT, STOPPED, Event, Processes
from distnn_launcher.verdict import Failure, describe_exit, first_cause

_POLL_SECONDS = 0.02
# Counted from the first failure: ranks that fail at the same moment get to say so, then SIGTERM, then the end.
_TERMINATE_SECONDS, _KILL_SECONDS = 0.25, 0.8
_INTERRUPT_SECONDS = 5
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Attempt:
    """One run of the job's ranks."""

    def __init__(self, plan: Plan, output: Output, signals: list[int], restarts: int) -> None:
        self._plan, self._output, self._signals = plan, output, signals
        self.failures: list[Failure] = []
        self.ending_signal = 0
        self._failed_at = self._deadline = math.inf
        self._is_terminated = False
        self._joined: set[int] = set()
        self._exited: set[int] = set()
        self._stopped_since: dict[int, float] = {}
        self._processes = self._start(plan.job_variables(restarts))

    def _start(self, job: dict[str, str]) -> Processes:
        plan, columns = self._plan, self._output.columns()
        if plan.backend == "mpi" or plan.hosts:
            return MpiProcesses(plan, job, columns)
        processes = Processes()
        for local_rank in range(plan.ranks):
            rank = plan.node_rank * plan.ranks + local_rank
            environment = rank_environment(job, rank, plan.world_size, local_rank, plan.ranks, plan.node_rank)
            processes.start(rank, plan.command, environment, has_input=rank == 0, columns=0 if rank else columns)
        return processes

    def run(self) -> None:
        try:
            while self._processes.running and time.monotonic() < self._deadline:
                for event in self._processes.poll(_POLL_SECONDS):
                    self._handle(event)
                self._output.refresh()
                self._forward_signals()
                self._look_for_trouble()
                self._wind_down()
        finally:
            self._is_terminated, self._failed_at = True, -math.inf
            for event in self._processes.close():
                self._handle(event)
            self._output.flush()

    def _fail(self, failure: Failure) -> None:
        if not self.ending_signal and all(failure.rank != other.rank for other in self.failures):
            self.failures.append(failure)
            self._failed_at = min(self._failed_at, time.monotonic())
            self._deadline = min(self._deadline, self._failed_at + _KILL_SECONDS)

    def _handle(self, event: Event) -> None:
        rank = event.rank
        if event.kind in (OUT, ERR):
            # Once the cause is known, mpiexec's account of the ending only buries it.
            if rank != MPIEXEC or not (self.failures or self.ending_signal):
                for note in self._output.feed(rank, event.kind, event.data):
                    self._take_note(rank, note)
        elif event.kind == STOPPED and rank != MPIEXEC:
            self._stopped_since[rank] = time.monotonic()
        elif event.kind in (CONTINUED, EXITED):
            self._stopped_since.pop(rank, None)
        if event.kind == EXITED:
            self._take_exit(rank, int(event.data))

    def _take_note(self, rank: int, note: dict[str, Any]) -> None:
        if note.get("event") == "joining":
            self._joined.add(rank)
        elif note.get("event") == "failed":
            self._output.log(rank, f"{note['text']}\n".encode(errors="replace"))
            self._fail(Failure(rank, note["text"], culprit=note["culprit"]))

    def _take_exit(self, rank: int, status: int) -> None:
        self._exited.add(rank)
        if rank == MPIEXEC and self.failures:
            return
        was_ended_here = self._is_terminated and status in (-signal.SIGTERM, -signal.SIGKILL)
        if status and not was_ended_here:
            text = describe_exit("mpiexec" if rank == MPIEXEC else f"rank {rank}", status)
            if last_words := self._output.last_words(rank, has_crashed=status < 0):
                text += f":\n{last_words.rstrip()}"
            self._fail(Failure(rank, text, 128 - status if status < 0 else status))

    def _look_for_trouble(self) -> None:
        """What the ranks cannot see for themselves."""
        timeout = self._plan.timeout
        for rank, since in self._stopped_since.items():
            if time.monotonic() - since > timeout:
                self._fail(Failure(rank, f"rank {rank} is stopped: it has given no sign of life for {timeout:g} s"))
        if self._joined and not self.failures:
            for rank in sorted(self._exited - self._joined - {MPIEXEC}):
                waiter = min(self._joined)
                self._fail(
                    Failure(rank, f"rank {rank} has exited, but rank {waiter} waits for it in init_process_group")
                )
        if self._output.is_closed and not self.ending_signal:
            self._signals.append(signal.SIGTERM)

    def _wind_down(self) -> None:
        """A rank that others blame is spared, since it may be about to say what happened."""
        if not self._is_terminated and time.monotonic() > self._failed_at + _TERMINATE_SECONDS:
            self._is_terminated = True
            cause = first_cause(self.failures)
            spared = {cause.rank if cause.culprit is None else cause.culprit} - self._exited
            self._processes.signal(signal.SIGTERM, spared)

    def _forward_signals(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number == signal.SIGTSTP:
                self._processes.signal(signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
                self._processes.signal(signal.SIGCONT)
            elif number not in _ENDING_SIGNALS:
                self._processes.signal(number)
            elif self.ending_signal:
                self._deadline = 0 if number == signal.SIGINT else self._deadline
            else:
                self.ending_signal, self._output.is_interrupted = number, number == signal.SIGINT
                grace = self._plan.timeout if number == signal.SIGTERM else _INTERRUPT_SECONDS
                self._deadline = min(self._deadline, time.monotonic() + grace)
                self._processes.signal(number)
                self._processes.signal(signal.SIGCONT)


def run_job(plan: Plan) -> int:
    """Returns the job's exit status."""
    signals: list[int] = []
    for number in (*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # as under nohup
            signal.signal(number, lambda number, frame: signals.append(number))
    for restarts in range(plan.max_restarts + 1):
        output = Output(plan.tag, plan.log_dir)
        if restarts:
            output.say(f"restarting the job ({restarts} of {plan.max_restarts})")
        attempt = _Attempt(plan, output, signals, restarts)
        attempt.run()
        status = _conclude(attempt.failures, output) if attempt.failures else 0
        if attempt.ending_signal:
            if not status:
                output.say(f"the job was ended by {signal.Signals(attempt.ending_signal).name}")
            return status or 128 + attempt.ending_signal
        if not status:
            break
    return status


def _conclude(failures: list[Failure], output: Output) -> int:
    cause = first_cause(failures)
    for other in failures:
        if other is not cause and other.culprit is None:
            output.say(f"rank {other.rank} failed too: {other.summary()}")
    output.say(cause.text)
    return cause.status
