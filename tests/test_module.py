import gc
import weakref
from collections import OrderedDict

import pytest

import distnn
from oracle import on_both


def network(T):
    nn = T.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(OrderedDict(conv=nn.Conv2d(1, 2, 3, padding=1), act=nn.ReLU(), flat=nn.Flatten()))
            self.head = nn.Linear(32, 3)
            self.again = self.head
            self.scale = nn.Parameter(T.ones(3))
            self.register_buffer("steps", T.tensor(0))
            self.register_buffer("scratch", T.ones(1), persistent=False)
            self.offset = nn.Buffer(T.ones(3))
            self.register_parameter("absent", None)

        def forward(self, x, gain=1):
            return self.head(self.body(x)) * self.scale * gain + self.offset

    T.manual_seed(0)
    return Net()


def test_members_names_and_repr():
    def run(T):
        net = network(T)
        net.late = T.nn.Parameter(T.zeros(1))
        net._modules["extra"] = T.nn.Dropout(0.1)
        del net.scale
        walks = net.named_parameters(), net.named_parameters(remove_duplicate=False), net.named_buffers()
        names = [[name for name, _ in walk] for walk in (*walks, net.named_children(), net.named_modules())]
        return names, repr(net), net.state_dict(), net.eval().extra.training, net.get_parameter("body.conv.bias")

    on_both(run)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda net: setattr(net, "scale", distnn.ones(3)), TypeError),
        (lambda net: setattr(net, "head", 3), TypeError),
        (lambda net: net.register_buffer("scale", distnn.ones(3)), KeyError),
        (lambda net: net.add_module("a.b", distnn.nn.ReLU()), KeyError),
        (lambda net: net.to(distnn.int64), TypeError),
        (lambda net: net.get_submodule("body.nothing"), AttributeError),
        (lambda net: distnn.nn.Module()(1), NotImplementedError),
    ],
)
def test_misuse_is_refused(action, error):
    with pytest.raises(error):
        action(network(distnn))


def test_state_dict_shares_memory_and_loads():
    def run(T):
        net = network(T)
        net.state_dict()["scale"].mul_(2)
        doubled = net.scale.detach().clone()
        state = {key: value + 1 for key, value in net.state_dict().items() if key != "offset"}
        keys = net.load_state_dict(state | {"head.stray": T.ones(1)}, strict=False)
        return doubled, list(keys), net.state_dict(), repr(net.load_state_dict(net.state_dict()))

    on_both(run)


def test_loading_names_every_fault():
    net = network(distnn)
    state = net.state_dict() | {"scale": distnn.ones(4), "stray": distnn.ones(1)}
    del state["steps"]
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"steps".*Unexpected.*"stray".*scale.*\[4\].*\[3\]'):
        net.load_state_dict(state)


def test_assign_and_extra_state():
    class Counting(distnn.nn.Linear):
        calls = 0

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, state):
            self.calls = state

    source, target = Counting(2, 2), Counting(2, 2)
    source.calls = 7
    target.load_state_dict(source.state_dict(), assign=True)
    source.weight.data.zero_()
    assert target.calls == 7 and not target.weight.any() and target.weight.requires_grad


def test_conversion_keeps_parameters_and_integer_buffers():
    def run(T):
        net = network(T)
        weight = net.head.weight
        net(T.ones(1, 1, 4, 4)).sum().backward()
        converted = net.double().head.weight.grad.clone()
        net.zero_grad()
        net(T.ones(1, 1, 4, 4, dtype=T.float64)).sum().backward()
        return weight is net.head.weight, converted, weight.grad, net.state_dict()

    on_both(run, tolerance=1e-5)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_hooks():
    def run(T):
        net, seen = network(T), []
        net.register_forward_pre_hook(lambda _, args: args[0] * 2)
        net.register_forward_pre_hook(lambda _, args, kwargs: (args, {"gain": 3}), with_kwargs=True)
        net.head.register_forward_hook(lambda _, args, output: output + 1)
        net.head.register_forward_hook(lambda _, args, output: seen.append(output), prepend=True)
        net.head.register_forward_hook(lambda *_: 1 / 0).remove()
        net.head.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 5,))
        net.body.act.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0].clamp(min=0),))
        net.body.conv.register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)))
        result = net(T.rand(2, 1, 4, 4))
        result.square().sum().backward()
        return result, seen, [parameter.grad for parameter in net.parameters()]

    on_both(run)


def test_a_hook_can_ask_to_run_after_an_error():
    layer, seen = distnn.nn.Linear(2, 2), []
    layer.register_forward_hook(lambda *_: seen.append("ordinary"))
    layer.register_forward_hook(lambda *_: seen.append("always"), always_call=True)
    with pytest.raises(RuntimeError):
        layer(distnn.ones(3))
    assert seen == ["always"]


def test_a_model_is_freed_without_the_collector():
    gc.disable()
    try:
        net = network(distnn)
        net(distnn.ones(1, 1, 4, 4)).sum().backward()
        weight = weakref.ref(net.head.weight)
        del net
        assert weight() is None
    finally:
        gc.enable()
