"""The states of distnn's, NumPy's and Python's default generators."""

import hashlib
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.checkpointing.pieces import Saved
from distnn.core.random import get_rng_state, initial_seed, set_rng_state

_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "distnn": (get_rng_state, set_rng_state),
    "numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
    "python": (random.getstate, random.setstate),
}


def capture() -> dict[str, Any]:
    return {name: get_state() for name, (get_state, _) in _GENERATORS.items()}


def fingerprints() -> dict[str, str]:
    """Equal on ranks whose generators were seeded alike."""
    states = capture() | {"distnn": initial_seed()}
    return {name: hashlib.sha256(pickle.dumps(state)).hexdigest() for name, state in states.items()}


def restore(saved: Saved, rank: int, everyones: list[dict[str, str]]) -> None:
    """A rank that the saving job did not have follows one that is seeded like it, or else keeps its own state."""
    for name, (_, set_state) in _GENERATORS.items():
        alike = (peer for peer in range(len(everyones)) if everyones[peer][name] == everyones[rank][name])
        source = rank if rank < saved.ranks else next(alike)
        if source < saved.ranks:
            set_state(saved.file(source)["random"][name])
