import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distnn
from oracle import on_both


def leaf(T, *shape):
    return T.tensor(np.random.default_rng(len(shape)).standard_normal(shape), requires_grad=True)


def test_gradients_accumulate_without_sharing_memory():
    def run(T):
        a, b, upstream = leaf(T, 3), leaf(T, 3), T.tensor([1.0, 2, 3], dtype=T.float64)
        for _ in range(2):
            (a + b).backward(upstream)
            ((a + b) * 2 + a).sum().backward()
        a.grad.mul_(10)
        return a.grad, b.grad, upstream

    on_both(run)


def test_hooks_see_and_replace_gradients():
    def run(T):
        x, seen = leaf(T, 3), []
        y = x * 2
        y.retain_grad()
        y.register_hook(seen.append)
        y.register_hook(lambda grad: grad * 3)
        x.register_hook(lambda grad: 1 / 0).remove()
        x.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.clone()))
        (y * y + x).sum().backward()
        return seen, y.grad, x.grad

    on_both(run)


def test_grad_leaves_dot_grad_alone_and_computes_only_what_is_asked():
    x, w = leaf(distnn, 3), leaf(distnn, 3)
    scaled = w * 2
    scaled.register_hook(lambda grad: pytest.fail("this gradient was not asked for"))
    (grad,) = distnn.autograd.grad((x * scaled).sum(), x)
    assert grad.tolist() == scaled.tolist()
    assert x.grad is None and w.grad is None
    with pytest.raises(RuntimeError, match="not have been used"):
        distnn.autograd.grad(x.sum(), [x, w])


def test_backward_into_chosen_inputs():
    def run(T):
        x, w = leaf(T, 3), leaf(T, 3)
        (x * w).sum().backward(inputs=[w])
        return x.grad, w.grad

    on_both(run)


def test_a_leaf_is_ready_before_backward_ends():
    first, last, events = leaf(distnn, 3), leaf(distnn, 3), []
    hidden = first.exp()
    hidden.register_hook(lambda grad: events.append("hidden"))
    last.register_post_accumulate_grad_hook(lambda _: events.append("last"))
    last.register_hook(lambda _: distnn.autograd.engine.at_end_of_backward(lambda: events.append("end")))
    (hidden * last).sum().backward()
    assert events == ["last", "hidden", "end"]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: (y := x.exp(), y.add_(1), y.sum().backward()), "modified by an inplace operation"),
        (lambda x: (y := x * 1, z := y * y, y[0].zero_(), z.sum().backward()), "modified by an inplace operation"),
        (lambda x: (y := x.exp().sum(), y.backward(), y.backward()), "second time"),
        (lambda x: x.add_(1), "leaf Variable"),
        (lambda x: x[0].zero_(), "view of a leaf"),
        (lambda x: (x * 2).backward(), "scalar outputs"),
        (lambda x: x.detach().sum().backward(), "does not require grad"),
        (lambda x: x.long().requires_grad_(), "floating point"),
        (lambda x: x.numpy(), "requires grad"),
    ],
)
def test_misuse_is_refused(action, message):
    with pytest.raises(RuntimeError, match=message):
        action(leaf(distnn, 3))


def test_modes():
    def run(T):
        x = leaf(T, 3)

        @T.no_grad()
        def generate():
            yield (x * 2).requires_grad

        with T.no_grad():
            inside = (x * 2).requires_grad
            with T.enable_grad():
                nested = (x * 2).requires_grad
            x -= 1
        with T.set_grad_enabled(False):
            switched = T.is_grad_enabled()
        return inside, nested, switched, [(item, T.is_grad_enabled()) for item in generate()], x

    on_both(run)


def test_function():
    def run(T):
        class Split(T.autograd.Function):
            @staticmethod
            def forward(ctx, x, power, scale):
                grown = (x * scale).exp()
                ctx.save_for_backward(x, scale, grown)
                ctx.power = power
                return grown, x**power, x.argmax()

            @staticmethod
            def backward(ctx, first, second, _):
                x, scale, grown = ctx.saved_tensors
                return first * grown * scale + second * ctx.power * x ** (ctx.power - 1), None, first * grown * x

        class Reverse(T.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.mark_dirty(x)
                return x.neg_()

            @staticmethod
            def backward(ctx, grad):
                return -2 * grad

        x, scale = leaf(T, 3), leaf(T)
        grown, _, place = Split.apply(x, 3, scale)
        (grad,) = T.autograd.grad(Reverse.apply(grown * 1).sum(), x, create_graph=True)
        (grad * grad).sum().backward()
        return grad, x.grad, scale.grad, place

    on_both(run)


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[None],
    lambda x: x[-1] if x.ndim > 1 and len(x) else x,
    lambda x: x.narrow(0, 0, len(x) // 2),
]
WRITES = [
    lambda x, w: x.mul_(w),
    lambda x, w: x.add_(w * 2),
    lambda x, w: x.copy_(w),
    lambda x, w: x.zero_(),
    lambda x, w: x.__setitem__(x > 0, w),
]
CHAINS = st.lists(st.sampled_from(VIEWS), max_size=3)


@given(st.booleans(), st.lists(st.tuples(CHAINS, st.sampled_from(WRITES)), min_size=1, max_size=3), CHAINS)
def test_writes_through_chains_of_views(tracked, writes, read):
    def through(x, chain):
        for view in chain:
            x = view(x)
        return x

    def run(T):
        x, w = leaf(T, 4, 3, 5).requires_grad_(tracked), leaf(T)
        base = x.permute(1, 0, 2) * 1
        early = through(base, read)
        for chain, write in writes:
            write(through(base, chain), w)
        loss = (early * early).sum() + (base * T.arange(5)).sum() + w
        sources = [x, w][not tracked :]
        first = T.autograd.grad(loss, sources, create_graph=True, materialize_grads=True)
        second = T.autograd.grad(sum((grad * grad).sum() for grad in first) + w, sources, materialize_grads=True)
        return base, early, [grad.detach() for grad in (*first, *second)]

    on_both(run)


def test_a_deep_graph_runs_and_is_freed_without_the_collector():
    gc.disable()
    try:
        x = y = leaf(distnn, 1)
        first = weakref.ref((y := y.tanh()).grad_fn)
        for _ in range(100_000):
            y = y + 1
        y.backward()
        assert x.grad.item() == pytest.approx(1 - np.tanh(x.item()) ** 2)
        del y
        assert first() is None
    finally:
        gc.enable()


def test_backward_passes_on_several_threads_all_reach_the_leaf():
    x, barrier = distnn.zeros(300_000, requires_grad=True), threading.Barrier(4)

    def work():
        for _ in range(30):
            barrier.wait()
            x.sum().backward()

    workers = [threading.Thread(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert (x.grad == 120).all()
