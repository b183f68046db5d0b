"""Mixed precision."""

from distnn.amp.autocast_mode import (
    autocast,
    custom_bwd,
    custom_fwd,
    get_autocast_dtype,
    is_autocast_enabled,
)
from distnn.amp.grad_scaler import GradScaler
