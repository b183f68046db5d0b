"""Settings for matrix products on a GPU."""

import dataclasses


@dataclasses.dataclass(slots=True)
class _MatmulSettings:
    allow_tf32: bool = False
    allow_fp16_reduced_precision_reduction: bool = True
    allow_bf16_reduced_precision_reduction: bool = True
    fp32_precision: str = "none"


matmul = _MatmulSettings()


def is_built() -> bool:
    return False
