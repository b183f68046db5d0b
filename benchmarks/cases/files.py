"""Saving and loading, to a temporary folder."""

import tempfile
from pathlib import Path

import safetensors.torch

from harness import Bench, floats

FOLDER = tempfile.TemporaryDirectory()
STATES = {
    "6 small": [(64, 37), (64,), (32, 64), (32,), (10, 32), (10,)],
    "450 small": [(48, 48), (48,), (48,)] * 150,
    "60 mixed": [(128, 77, 3, 3), (128,), (128,)] * 20,
    "8 large": [(2000, 2000), (2000,)] * 4,
}


def functions(T, suffix):
    if T.__name__ == "torch" and suffix == "safetensors":
        # That loader only maps the file, so a copy makes it read the values too.
        load = safetensors.torch.load_file
        return safetensors.torch.save_file, lambda path: {name: x.clone() for name, x in load(path).items()}
    return T.save, T.load


def case(action, suffix, name):
    def build(T):
        state = {f"layer{number}": floats(T, *shape) for number, shape in enumerate(STATES[name])}
        path = Path(FOLDER.name, f"{T.__name__}.{suffix}")
        save, load = functions(T, suffix)
        save(state, path)
        if action == "save":
            return lambda: save(state, path) or state["layer0"]
        return lambda: load(path)["layer0"]

    return Bench(f"{action} .{suffix} {name}", build)


CASES = [
    case(action, suffix, name) for action in ("save", "load") for suffix in ("pt", "safetensors") for name in STATES
]
