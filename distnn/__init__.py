"""distnn: fast distributed training of neural networks, with PyTorch's API."""

import typing
from math import e, inf, nan, pi

from distnn import autograd, ops
from distnn.amp import GradScaler, autocast, get_autocast_dtype, is_autocast_enabled
from distnn.autograd import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from distnn.core.devices import device
from distnn.core.dtypes import (
    bfloat16,
    can_cast,
    dtype,
    finfo,
    float16,
    float32,
    float64,
    get_default_dtype,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    set_default_dtype,
    uint8,
)
from distnn.core.dtypes import bool_ as bool
from distnn.core.lazy import submodule
from distnn.core.random import (
    Generator,
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from distnn.core.size import Size
from distnn.core.tensor import Tensor
from distnn.nn.top_level import *
from distnn.ops.namespace import *
from distnn.serialization import load, save
from distnn.settings import *
from distnn_kernels.cpu.jit.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
newaxis = None

if typing.TYPE_CHECKING:
    from distnn import (
        accelerator,
        amp,
        ao,
        backends,
        cuda,
        distributed,
        linalg,
        nn,
        optim,
        parallel,
        quantization,
        random,
        utils,
    )
    from distnn.checkpointing import Checkpointer
    from distnn.utils.model_summary import summary


def __getattr__(name: str) -> typing.Any:
    """Sub-packages load on first use, so that `import distnn` alone reaches all of them."""
    if name == "Checkpointer":
        return submodule(__name__, "checkpointing").Checkpointer
    if name == "summary":
        return submodule("distnn.utils", "model_summary").summary
    if name.endswith("_") and name[:-1] in globals() and hasattr(Tensor, name):  # distnn.relu_(x) is x.relu_()
        return getattr(Tensor, name)
    return submodule(__name__, name)
