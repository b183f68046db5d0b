"""The Mersenne Twister MT19937, and uniform and normal numbers from its words, on the host."""

import math
import os
import threading

import numpy as np

from distnn_kernels.cpu.jit import LANES, Doubles, Pointer, Value, emitted, kernel
from distnn_kernels.cpu.jit.simd import load, store
from distnn_kernels.cpu.memory import empty
from distnn_kernels.formula import where
from distnn_kernels.layout import ceil_div

STATE_WORDS = 624  # a state holds these, and then how many of them are used up
NORMAL_BLOCK = 16  # uniform numbers become normal ones this many at a time
_MIDDLE = 397
_WORD, _DOUBLE = np.dtype(np.uint32), np.dtype(np.float64)

_lock = threading.Lock()  # kernels run without the GIL
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def seeded_state(seed: int) -> np.ndarray:
    words = np.random.RandomState(seed & 0xFFFFFFFF).get_state(legacy=False)["state"]["key"]
    return np.append(words, STATE_WORDS).astype(_WORD)


@emitted
def _twist(here: Pointer, following: Pointer, far: Pointer, count: Value) -> None:
    joined = (here.load_up_to(LANES, count) & 0x80000000) | (following.load_up_to(LANES, count) & 0x7FFFFFFF)
    here.store_up_to(far.load_up_to(LANES, count) ^ (joined >> 1) ^ (-(joined & 1) & 0x9908B0DF), count)


@emitted
def _tempered(word: Value) -> Value:
    word = word ^ (word >> 11)
    word = word ^ ((word << 7) & 0x9D2C5680)
    word = word ^ ((word << 15) & 0xEFC60000)
    return word ^ (word >> 18)


@kernel
def _draw(start: int, stop: int, state: Pointer, words: Pointer, count: int) -> None:
    used, done = int(np.int64(state[STATE_WORDS])), 0
    turn, last = STATE_WORDS - _MIDDLE, STATE_WORDS - 1
    while done < count:
        if used >= STATE_WORDS:
            for place in range(0, turn, LANES):
                _twist(state + place, state + (place + 1), state + (place + _MIDDLE), turn - place)
            for place in range(turn, last, LANES):
                _twist(state + place, state + (place + 1), state + (place - turn), last - place)
            _twist(state + last, state, state + (_MIDDLE - 1), 1)
            used = 0
        batch = min(STATE_WORDS - used, count - done)
        for place in range(0, batch, LANES):
            store(words + (done + place), _tempered(load(state + (used + place), batch - place)), batch - place)
        used, done = used + batch, done + batch
    state[STATE_WORDS] = used


def draw_words(state: np.ndarray, count: int) -> np.ndarray:
    """The next 32-bit outputs."""
    words = empty((count,), _WORD)
    with _lock:
        _draw[_WORD](1, 0, state, words, count)
    return words


def _unit(values: Pointer, lanes: int, count: Value) -> Value:
    """Numbers in [0, 1), from the words that lie in `values`. A float64 takes two words, the high one first."""
    bits = values.load_up_to(lanes, count).view(f"u{values.dtype.itemsize}")
    if values.dtype.itemsize == 8:
        bits = (bits << 32) | (bits >> 32)
    digits = np.finfo(values.dtype).nmant + 1
    return (bits & (2**digits - 1)).view(f"i{values.dtype.itemsize}").to(values.dtype) * 2.0**-digits


@emitted
def _make_uniform(values: Pointer, count: Value, low: Value, high: Value) -> None:
    low, high = low.to(values.dtype), high.to(values.dtype)
    scaled = (_unit(values, LANES, count).to(np.float64) * (high - low) + low).to(values.dtype)
    values.store_up_to(where(scaled == high, low, scaled), count)


@kernel
def _uniform(start: int, stop: int, values: Pointer, count: int, low: float, high: float) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        _make_uniform(values + place, count - place, low, high)


@emitted
def _make_normal(values: Pointer, count: Value, mean: Value, std: Value) -> None:
    """Box and Muller's transform of two blocks. Each block's first half pairs with its second."""
    half = NORMAL_BLOCK // 2
    fronts = [*range(half), *range(NORMAL_BLOCK, NORMAL_BLOCK + half)]
    backs = [lane + half for lane in fronts]
    first, second = _unit(values, NORMAL_BLOCK, count), _unit(values + NORMAL_BLOCK, NORMAL_BLOCK, count - NORMAL_BLOCK)
    radius = (-2 * (1 - first.shuffle(second, fronts)).log()).sqrt()
    angle = first.shuffle(second, backs) * (2 * math.pi)
    across, up = radius * angle.cos() * std + mean, radius * angle.sin() * std + mean
    values.store(across.shuffle(up, fronts))
    (values + NORMAL_BLOCK).store_up_to(across.shuffle(up, backs), count - NORMAL_BLOCK)


@kernel
def _normal(start: int, stop: int, values: Pointer, count: int, mean: float, std: float) -> None:
    for place in range(start * 2 * NORMAL_BLOCK, stop * 2 * NORMAL_BLOCK, 2 * NORMAL_BLOCK):
        _make_normal(values + place, count - place, mean, std)


def uniform_from(words: np.ndarray, dtype: np.dtype, low: float, high: float) -> np.ndarray:
    """Turn words, in their own memory, into float32 or float64 numbers in [low, high)."""
    values = words.view(dtype)
    _uniform[dtype](ceil_div(values.size, LANES), values.size // 2, values, values.size, low, high)
    return values


def normal_from(words: np.ndarray, dtype: np.dtype, mean: float, std: float) -> np.ndarray:
    """Turn words, in their own memory, into normal numbers. Those after the last whole block mean nothing."""
    values = words.view(dtype)
    whole = values.size - values.size % NORMAL_BLOCK
    _normal[dtype](ceil_div(whole, 2 * NORMAL_BLOCK), 2 * whole, values, whole, mean, std)
    return values


@kernel
def _normal_pairs(start: int, stop: int, values: Doubles) -> None:
    for place in range(2 * start, 2 * stop, 2):
        radius, angle = math.sqrt(-2 * math.log1p(-values[place + 1])), 2 * math.pi * values[place]
        values[place], values[place + 1] = radius * math.cos(angle), radius * math.sin(angle)


def normal_pairs_from(words: np.ndarray) -> np.ndarray:
    """Turn each four words, in their own memory, into two standard normal float64 numbers."""
    values = uniform_from(words, _DOUBLE, 0.0, 1.0)
    _normal_pairs[_DOUBLE](values.size // 2, 40 * values.size, values)
    return values
