"""Start a job's ranks, watch them, and end them all together."""

import math
import os
import signal
import time

from distnn_launcher.mpiexec import MPIEXEC, MpiProcesses
from distnn_launcher.output import Output
from distnn_launcher.plan import Plan, rank_environment
from distnn_launcher.processes import ERR, EXITED, OUT, STOPPED, Event, Processes
from distnn_launcher.verdict import Failure, Verdict, shell_status, signal_name

_POLL_SECONDS = 0.02
_INTERRUPT_SECONDS = 5
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Attempt:
    """One run of the job's ranks."""

    def __init__(self, plan: Plan, output: Output, signals: list[int], restarts: int) -> None:
        self._plan, self._output, self._signals = plan, output, signals
        self.ending_signal = 0
        self._verdict, self._deadline = Verdict(), math.inf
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

    def run(self) -> int:
        """Returns the exit status."""
        processes, verdict = self._processes, self._verdict
        try:
            while processes.running and time.monotonic() < self._deadline and not verdict.is_time_up():
                events = processes.poll(_POLL_SECONDS)
                self._forward_signals()
                for event in events:
                    self._handle(event)
                self._output.refresh()
                self._look_for_stopped_ranks()
                if (spared := verdict.spared()) is not None:
                    processes.signal(signal.SIGTERM, spared)
        finally:
            verdict.is_terminating = True
            for event in processes.close():
                self._handle(event)
            self._output.flush()
        return self._conclude()

    def _handle(self, event: Event) -> None:
        rank, output, verdict = event.rank, self._output, self._verdict
        if rank == MPIEXEC and (verdict.failures or self.ending_signal):
            return  # once the cause is known, mpiexec's account of the ending only buries it
        if event.kind in (OUT, ERR):
            for note in output.feed(rank, event.kind, event.data):
                if text := note.get("text"):
                    output.log(rank, f"{text}\n".encode(errors="replace"))
                if not self.ending_signal:
                    verdict.take_note(rank, note)
                elif note.get("is_error"):  # in a handler that was meant to save a checkpoint, say
                    output.say(note["text"])
        elif event.kind == STOPPED and rank != MPIEXEC:
            self._stopped_since[rank] = time.monotonic()
        else:
            self._stopped_since.pop(rank, None)
        if event.kind == EXITED and not self.ending_signal:
            status = int(event.data)
            last_words = output.last_words(rank, has_crashed=status < 0)
            verdict.take_exit(rank, status, last_words, who="mpiexec" if rank == MPIEXEC else "")

    def _look_for_stopped_ranks(self) -> None:
        """The other ranks would notice only while they wait for it."""
        timeout = self._plan.timeout
        for rank, since in self._stopped_since.items():
            if time.monotonic() - since > timeout:
                text = f"rank {rank} is stopped: it has given no sign of life for {timeout:g} s"
                self._verdict.fail(Failure(rank, text))

    def _forward_signals(self) -> None:
        if self._output.is_closed and not self.ending_signal:
            self._signals.append(signal.SIGTERM)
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
                grace = self._plan.grace_period if number == signal.SIGTERM else _INTERRUPT_SECONDS
                self._deadline = time.monotonic() + grace
                self._processes.signal(number)
                self._processes.signal(signal.SIGCONT)

    def _conclude(self) -> int:
        if not self._verdict.failures:
            if self.ending_signal:
                self._output.say(f"the job was ended by {signal_name(self.ending_signal)}")
            return shell_status(-self.ending_signal)
        cause = self._verdict.cause()
        for other in self._verdict.failures:
            if other is not cause and other.culprit is None:
                self._output.say(f"rank {other.rank} failed too: {other.summary()}")
        self._output.say(cause.text)
        return shell_status(cause.status or 1)


def run_job(plan: Plan) -> int:
    """Returns the job's exit status."""
    signals: list[int] = []
    for number in (*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup is respected
            signal.signal(number, lambda number, frame: signals.append(number))
    for restarts in range(plan.max_restarts + 1):
        output = Output(plan.tag, plan.log_dir)
        if restarts:
            output.say(f"restarting the job ({restarts} of {plan.max_restarts})")
        attempt = _Attempt(plan, output, signals, restarts)
        if not (status := attempt.run()) or attempt.ending_signal:
            break
    return status
