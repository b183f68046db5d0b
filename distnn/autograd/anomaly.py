"""Anomaly detection: name the op, and the line that called it, whose gradient failed or first held a NaN."""

import traceback
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distnn.core.tensor import Tensor

enabled = False
_checks_nan = True
_origins: weakref.WeakKeyDictionary[Any, traceback.StackSummary] = weakref.WeakKeyDictionary()
_AUTOGRAD = str(Path(__file__).parent)


def is_anomaly_enabled() -> bool:
    return enabled


def _switch(setting: tuple[bool, bool]) -> tuple[bool, bool]:
    global enabled, _checks_nan
    previous, (enabled, _checks_nan) = (enabled, _checks_nan), setting
    return previous


class detect_anomaly:
    """Detects anomalies in a `with` block, which should hold both the forward and the backward pass. It is slow."""

    def __init__(self, check_nan: bool = True) -> None:
        self._setting = True, check_nan

    def __enter__(self) -> None:
        self._previous = _switch(self._setting)

    def __exit__(self, *exception: object) -> None:
        _switch(self._previous)


class set_detect_anomaly(detect_anomaly):
    """Takes effect at once; as a context manager, only for its block."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._previous = _switch((bool(mode), check_nan))

    def __enter__(self) -> None:
        pass


def note_origin(node: Any) -> None:
    _origins[node] = traceback.extract_stack()


def run_checked(node: Any, grad: Any, needs: Sequence[Any]) -> Sequence[Any]:
    try:
        grads = node.run(grad, needs)
        for number, (result, need) in enumerate(zip(grads, needs)):
            if _checks_nan and need and isinstance(result, Tensor) and result.isnan().any():
                raise RuntimeError(f"Function '{node.name()}' returned nan values in its {number}th output.")
        return grads
    except Exception as error:
        frames = [frame for frame in _origins.get(node, ()) if not frame.filename.startswith(_AUTOGRAD)]
        origin = "".join(traceback.format_list(frames)) or "  (it ran before anomaly detection was switched on)"
        error.add_note(f"Error detected in {node.name()}. Traceback of the forward call:\n{origin}")
        raise
