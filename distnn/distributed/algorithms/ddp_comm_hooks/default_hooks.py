"""PyTorch's stock communication hooks. Here each only names the dtype that gradients travel in."""

from typing import NamedTuple

from distnn.core import dtypes


class StockHook(NamedTuple):
    wire_dtype: dtypes.dtype | None


allreduce_hook = StockHook(None)
fp16_compress_hook = StockHook(dtypes.float16)
bf16_compress_hook = StockHook(dtypes.bfloat16)
