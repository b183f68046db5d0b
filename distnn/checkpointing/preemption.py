"""SIGTERM as a request to save and stop."""

import os
import signal
import threading
import weakref
from types import FrameType
from typing import Any

EXIT_STATUS = 128 + signal.SIGTERM

_listeners: weakref.WeakSet["Preemption"] = weakref.WeakSet()
_earlier_handler: Any = signal.SIG_DFL
os.register_at_fork(after_in_child=_listeners.clear)


class Preemption:
    """While one of these is alive, SIGTERM sets `is_requested`, and ends the process only after the grace period."""

    def __init__(self, grace_period: float) -> None:
        global _earlier_handler
        self.grace_period, self.is_requested = grace_period, False
        if grace_period and threading.current_thread() is threading.main_thread():
            _listeners.add(self)
            if (handler := signal.signal(signal.SIGTERM, _on_signal)) is not _on_signal:
                _earlier_handler = handler

    def close(self) -> None:
        _listeners.discard(self)
        if self.is_requested:  # nothing will act on it any more
            signal.raise_signal(signal.SIGTERM)


def _on_signal(number: int, frame: FrameType | None) -> None:
    for listener in list(_listeners):
        if not listener.is_requested:
            listener.is_requested = True
            timer = threading.Timer(listener.grace_period, _give_up, [listener.grace_period])
            timer.daemon = True
            timer.start()
    if callable(_earlier_handler):
        _earlier_handler(number, frame)
    elif not _listeners and _earlier_handler != signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _give_up(seconds: float) -> None:
    text = f"distnn: still running {seconds:g} s after SIGTERM. Call Checkpointer.step() every step, or allow longer.\n"
    try:
        os.write(2, text.encode())
    finally:
        os._exit(EXIT_STATUS)
