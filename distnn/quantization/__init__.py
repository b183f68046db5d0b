"""Post-training quantization to int8, in eager mode."""

from distnn.nn.quantized import FloatFunctional
from distnn.quantization.conversion import convert, prepare, quantize, quantize_dynamic
from distnn.quantization.fusion import fuse_modules
from distnn.quantization.observer import (
    HistogramObserver,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    ObserverBase,
    PerChannelMinMaxObserver,
    PlaceholderObserver,
)
from distnn.quantization.qconfig import (
    QConfig,
    default_dynamic_qconfig,
    default_histogram_observer,
    default_observer,
    default_per_channel_qconfig,
    default_per_channel_weight_observer,
    default_qconfig,
    default_weight_observer,
    get_default_qconfig,
    per_channel_dynamic_qconfig,
)
from distnn.quantization.stubs import DeQuantStub, QuantStub, QuantWrapper
