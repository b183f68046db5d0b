"""Quantized layers, forward only. Each framework rounds for itself, so the results are not compared."""

import warnings

from harness import Bench, floats


def quantized(name, make, *shape, dynamic=False):
    def build(T):
        tools, x = T.ao.quantization, floats(T, *shape)
        model = T.nn.Sequential(make(T.nn)).eval()
        with warnings.catch_warnings(action="ignore"):
            if dynamic:
                model = tools.quantize_dynamic(model)
            else:
                model.qconfig = tools.default_per_channel_qconfig
                prepared = tools.prepare(model)
                prepared(x)
                model = tools.convert(prepared)
                x = x.contiguous(memory_format=T.channels_last) if len(shape) == 4 else x
                x = T.quantize_per_tensor(x, 0.05, 64, T.quint8)
        layer = model[0]
        return lambda: layer(x)

    return Bench(f"{'dynamic' if dynamic else 'int8'} {name} {'x'.join(map(str, shape))}", build, False)


CASES = [
    quantized("Linear 37", lambda nn: nn.Linear(77, 37), 5, 77),
    quantized("Linear 4096", lambda nn: nn.Linear(1024, 4096), 1, 1024),
    quantized("Linear 3072", lambda nn: nn.Linear(768, 3072), 128, 768),
    quantized("Linear 37", lambda nn: nn.Linear(77, 37), 5, 77, dynamic=True),
    quantized("Linear 768", lambda nn: nn.Linear(3072, 768), 4, 77, 3072, dynamic=True),
    quantized("Conv1d 5", lambda nn: nn.Conv1d(37, 48, 5, padding=2), 8, 37, 77),
    quantized("Conv2d 7/2", lambda nn: nn.Conv2d(3, 64, 7, 2, 3), 1, 3, 224, 224),
    quantized("Conv2d 3", lambda nn: nn.Conv2d(64, 64, 3, padding=1), 4, 64, 56, 56),
    quantized("Conv2d 3", lambda nn: nn.Conv2d(512, 512, 3, padding=1), 4, 512, 7, 7),
    quantized("Conv2d 3/2", lambda nn: nn.Conv2d(128, 256, 3, 2, 1), 1, 128, 28, 28),
    quantized("Conv2d 1", lambda nn: nn.Conv2d(24, 144, 1), 4, 24, 56, 56),
    quantized("Conv2d depthwise", lambda nn: nn.Conv2d(144, 144, 3, padding=1, groups=144), 4, 144, 28, 28),
    quantized("Conv3d 3", lambda nn: nn.Conv3d(16, 32, 3, padding=1), 1, 16, 8, 16, 16),
]
