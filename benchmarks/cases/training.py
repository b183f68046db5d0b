"""What a training step does besides forward and backward."""

import warnings

from harness import Bench, floats, layer

MODELS = {
    "6 small": [(64, 37), (64,), (32, 64), (32,), (10, 32), (10,)],
    "150 small": [(48, 48), (48,), (48,)] * 50,
    "60 mixed": [(128, 77, 3, 3), (128,), (128,)] * 20,
    "4 large": [(1500, 1500), (1500,)] * 2,
}
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 1e-4}),
    ("AdamW", {}),
    ("AdamW", {"fused": True}),
    ("NAdam", {}),
    ("RMSprop", {}),
    ("Adadelta", {}),
]


def with_gradients(T, model):
    params = [T.nn.Parameter(floats(T, *shape)) for shape in MODELS[model]]
    for param in params:
        param.grad = floats(T, *param.shape, seed=1)
    return params


def step(name, options, model):
    def build(T):
        params = with_gradients(T, model)
        optimizer = getattr(T.optim, name)(params, **options)
        return lambda: optimizer.step() or params[0]

    return Bench(f"{name} {' '.join(options)} {model}", build)


def clip(model):
    def build(T):
        params, limit = with_gradients(T, model), 10.0

        def run():
            nonlocal limit
            limit *= 0.999  # so that every call has something to clip
            return T.nn.utils.clip_grad_norm_(params, limit)

        return run

    return Bench(f"clip_grad_norm_ {model}", build)


def average(model):
    def build(T):
        swa, module = T.optim.swa_utils, T.nn.ParameterList(with_gradients(T, model))
        averaged = swa.AveragedModel(module, multi_avg_fn=swa.get_ema_multi_avg_fn())
        return lambda: averaged.update_parameters(module) or averaged.module[0]

    return Bench(f"moving average {model}", build)


def lbfgs(size):
    def build(T):
        start, scales = floats(T, size), floats(T, size, seed=1).exp()

        def run():
            x = start.clone().requires_grad_()

            def closure():
                x.grad = x.detach() * scales
                return x.detach().dot(x.grad) / 2

            return T.optim.LBFGS([x], line_search_fn="strong_wolfe").step(closure)

        return run

    return Bench(f"LBFGS {size}", build)


def normalised(method, width):
    def make(nn):
        with warnings.catch_warnings(action="ignore"):
            return getattr(nn.utils, method)(nn.Linear(width, width))

    return layer(f"{method} Linear", make, (8, width))


CASES = [
    *(step(name, options, model) for name, options in OPTIMIZERS for model in MODELS),
    *(case(model) for case in (clip, average) for model in MODELS),
    *map(lbfgs, (300, 200_000)),
    *(normalised(method, width) for method in ("weight_norm", "spectral_norm") for width in (37, 900)),
]
