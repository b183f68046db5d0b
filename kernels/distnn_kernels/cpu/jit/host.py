"""What the processor that Numba compiles for can do."""

import os
import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
CONVERTS_FLOAT16 = IS_ARM or "f16c" in _ENABLED

_NATIVE_BITS = 512 if "avx512f" in _ENABLED else 256 if "avx" in _ENABLED else 128
_BITS = os.environ.get("DISTNN_VECTOR_BITS", str(_NATIVE_BITS))
if _BITS not in ("128", "256", "512"):
    raise ValueError(f"DISTNN_VECTOR_BITS must be 128, 256 or 512, not {_BITS!r}")

VECTOR_BYTES = int(_BITS) // 8
REGISTERS = 32 if IS_ARM or "avx512f" in _ENABLED else 16
# Vectors of every dtype have this many lanes, so that they mix freely; a float64 one fills two registers.
LANES = VECTOR_BYTES // 4
