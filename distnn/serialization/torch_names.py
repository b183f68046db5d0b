"""What PyTorch's files call the things that distnn has too."""

from typing import Any

from distnn.core import devices, dtypes
from distnn.core.size import Size
from distnn.core.tensor import Tensor
from distnn.nn.parameter import Parameter
from distnn.ops.quantized import qscheme
from distnn.ops.tensor_types import TENSOR_TYPES

STORAGE_NAMES = {kind.dtype: f"torch.{kind.__name__.removesuffix('Tensor')}Storage" for kind in TENSOR_TYPES.values()}
STORAGE_NAMES |= {dtypes.quint8: "torch.QUInt8Storage", dtypes.qint8: "torch.QInt8Storage"}
NAMED: dict[str, Any] = {
    "torch.Size": Size,
    "torch.Tensor": Tensor,
    "torch.device": devices.device,
    "torch.nn.parameter.Parameter": Parameter,
    **{f"torch.{dtype.name}": dtype for dtype in STORAGE_NAMES},
    **{f"torch.{scheme.name}": scheme for scheme in qscheme},
}
REBUILD_TENSOR = "torch._utils._rebuild_tensor_v2"
REBUILD_PARAMETER = "torch._utils._rebuild_parameter"
REBUILD_PARAMETER_WITH_STATE = "torch._utils._rebuild_parameter_with_state"
REBUILD_QUANTIZED = "torch._utils._rebuild_qtensor"
REBUILD_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
