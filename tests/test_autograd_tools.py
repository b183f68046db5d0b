import weakref

import pytest

import distnn
from distnn import autograd, nn
from distnn.utils.checkpoint import checkpoint, checkpoint_sequential
from oracle import on_both


def doubles(*shape):
    return distnn.randn(*shape, dtype=distnn.float64, requires_grad=True)


class Cube(autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor * ctx.saved_tensors[0] ** 2, None


def test_gradcheck_tells_right_from_wrong():
    x = doubles(2, 3)
    before = x.tolist()
    assert autograd.gradcheck(Cube.apply, (x, 3)) and autograd.gradgradcheck(Cube.apply, (x, 3))
    assert not autograd.gradcheck(Cube.apply, (x, 2), raise_exception=False)
    with pytest.raises(RuntimeError, match="output 0 with respect to input 0"):
        autograd.gradcheck(Cube.apply, (x, 2))
    assert x.tolist() == before and x.grad is None


def test_once_differentiable_refuses_a_second_derivative():
    class Once(Cube):
        backward = staticmethod(autograd.function.once_differentiable(Cube.backward))

    x = doubles(3)
    (grad,) = autograd.grad(Once.apply(x, 3).sum(), x, create_graph=True)
    assert distnn.allclose(grad, 3 * x**2)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()


def test_jacobian_hessian_and_vjp():
    def run(T):
        functional, x, y = T.autograd.functional, T.rand(2, 3), T.rand(3)
        return (
            functional.jacobian(lambda a, b: ((a * b).tanh(), b.sum()), (x, y)),
            functional.hessian(lambda a: (a**3).sum() * a[0], y),
            functional.vjp(lambda a: a.exp().sum(0), x, y),
        )

    on_both(run)


def test_anomaly_detection_names_the_op_and_its_line():
    x = distnn.tensor([-1.0, 4.0], requires_grad=True)
    with autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"SqrtBackward0.*nan") as caught:
        roots = (x * 2).sqrt()
        roots.sum().backward()
    assert "roots = (x * 2).sqrt()" in caught.value.__notes__[0]
    assert not autograd.is_anomaly_enabled()


@pytest.mark.parametrize("create_graph", [False, True])
def test_checkpoint_gives_the_same_gradients(create_graph):
    def run(call):
        distnn.manual_seed(0)
        layer, x, calls = nn.Linear(4, 4).double(), doubles(3, 4), []
        shift = layer.bias * 2  # closed over, and derived from a parameter that the function also uses
        for tensor in (shift, layer.weight):
            tensor.register_hook(lambda grad: calls.append(1) or grad * 2)

        def block(parts, scale):
            hidden = nn.functional.dropout(layer(parts["x"]).tanh() + shift, 0.3) * distnn.rand(4)
            return {"out": call(lambda y: layer(y * scale), hidden), "same": parts["x"], "count": 1}

        result = call(block, {"x": x}, scale=3)
        loss = (result["out"] * result["same"]).sum() + shift.sum()
        grads = autograd.grad(loss, [x, *layer.parameters()], create_graph=create_graph)
        if create_graph:
            grads += autograd.grad(grads[0].square().sum(), list(layer.parameters()))
        return distnn.cat([grad.flatten() for grad in (*grads, distnn.rand(1))]), len(calls)

    plain, checkpointed = run(lambda function, *args, **kwargs: function(*args, **kwargs)), run(checkpoint)
    assert distnn.allclose(plain[0], checkpointed[0], rtol=1e-12) and plain[1] == checkpointed[1]


def test_checkpoint_frees_activations_and_notices_changed_inputs():
    activations = []

    def block(x):
        hidden = x.exp()
        activations.append(weakref.ref(hidden._array))
        return hidden.sin()

    x = doubles(3) * 1
    y = checkpoint(block, x)
    assert activations[0]() is None
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_checkpoint_sequential_trains_a_model_whose_input_needs_no_gradient():
    model, x = nn.Sequential(*[nn.Linear(3, 3) for _ in range(5)]), distnn.rand(2, 3)
    expected = autograd.grad(model(x).sum(), list(model.parameters()))
    checkpoint_sequential(model, 2, x).sum().backward()
    assert all(distnn.equal(parameter.grad, grad) for parameter, grad in zip(model.parameters(), expected, strict=True))
