"""Random generators. Seeded alike, they give PyTorch's numbers: its CPU generator is MT19937."""

import operator
import secrets
import struct
from typing import Any

import numpy as np

from distnn.core import devices
from distnn.core.tensor import Tensor, wrap
from distnn_kernels.cpu import twister

_DEFAULT_SEED = 67280421310721
_STATE = struct.Struct("<QQQd?624I")  # seed, masks drawn, position, spare normal, whether there is one, words
_PYTORCH_STATE = struct.Struct("<Qi12x624Q8xd8xi12x")  # seed, words left + 1, words, spare normal, whether there is one
_MASK_64 = 2**64 - 1


def _unpacked(state: bytes) -> tuple[Any, ...]:
    """The fields of `_STATE`, also from a state that PyTorch saved."""
    if len(state) == _PYTORCH_STATE.size:
        seed, left, *words, spare, has_spare = _PYTORCH_STATE.unpack(state)
        return seed, 0, len(words) + 1 - left, spare, has_spare, *words
    if len(state) != _STATE.size:
        raise RuntimeError(f"Expected a generator state of {_STATE.size} bytes, but got {len(state)}")
    return _STATE.unpack(state)


class Generator:
    def __init__(self, device: "str | devices.device" = "cpu") -> None:
        self.device = devices.resolve(device)
        self.stream = 0  # generators with one seed but different streams draw different dropout masks
        self.manual_seed(_DEFAULT_SEED)

    def manual_seed(self, seed: int) -> "Generator":
        seed = operator.index(seed)
        if not -(2**63) <= seed <= _MASK_64:
            raise ValueError(f"a seed must fit in 64 bits, but got {seed}")
        self._seed, self._masks_drawn = seed & _MASK_64, 0
        self._twister = twister.seeded_state(seed)
        self.spare_normal: float | None = None
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        (*words, position), spare = self._twister.tolist(), self.spare_normal
        packed = _STATE.pack(self._seed, self._masks_drawn, position, spare or 0, spare is not None, *words)
        return wrap(np.frombuffer(packed, np.uint8).copy())

    def set_state(self, new_state: Tensor) -> "Generator":
        seed, masks_drawn, position, spare, has_spare, *words = _unpacked(new_state.numpy().tobytes())
        if not 0 <= position <= len(words):
            raise RuntimeError(f"Invalid generator state: position {position} of {len(words)}")
        self._twister = np.array([*words, position], np.uint32)
        self._seed, self._masks_drawn, self.spare_normal = seed, masks_drawn, spare if has_spare else None
        return self

    def words(self, count: int) -> np.ndarray:
        """The next 32-bit outputs."""
        return twister.draw_words(self._twister, count)

    def double_words(self, count: int) -> np.ndarray:
        swapped = self.words(2 * count).view(np.uint64)  # the first word of a pair is the high one
        return swapped << 32 | swapped >> 32

    def next_mask_key(self) -> int:
        """A signed 64-bit key for a counter-based mask. It leaves the other numbers' sequence alone."""
        self._masks_drawn += 1
        key = 0
        for part in (self._seed, self.stream, self._masks_drawn):  # SplitMix64's finaliser
            key = (key + part + 0x9E3779B97F4A7C15) & _MASK_64
            key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
            key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK_64
            key ^= key >> 31
        return key - 2**63


default_generator = Generator()
default_generator.seed()


def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)
