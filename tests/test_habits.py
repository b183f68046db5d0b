"""What scripts do with tensors besides calling ops: aliasing, copying, old constructors, exchange, device checks."""

import copy
import gc
import multiprocessing
import pickle

import numpy as np
import pytest
import torch

import distnn
from oracle import dtype_name, on_both


def test_in_place_operators_in_a_data_dependent_loop():
    def run(T):
        skip = T.randn(5, requires_grad=True)
        out = skip * 40
        out += skip
        while out.abs().sum() > 1:
            out /= 2
        T.nn.ReLU(True)(out)
        return out, T.autograd.grad(out.square().sum(), skip)

    on_both(run)


def test_a_one_element_tensor_is_a_number():
    def run(T):
        x, one, two = T.arange(12.0).view(4, 3), T.tensor(1), T.tensor([2])
        texts = f"{x.mean():.4f} {one}", ["a", "b"][one], list(range(two)), "yes" if x[one, one] > 3 else "no"
        return texts, x[one], x[two], x[one:two], x[:, ::two], x.view(two, -1), T.zeros(one, two), float(x[1:2, 1])

    on_both(run)
    assert f"{distnn.tensor([0.5]):.4f}" == "0.5000"


def test_a_slice_keeps_the_bounds_that_it_was_made_with():
    x, end = distnn.ones(4, requires_grad=True), distnn.tensor(2)
    part = x[:end]
    end += 1
    part.sum().backward()
    assert x.grad.tolist() == [1, 1, 0, 0]


def test_data_numpy_and_state_dict_share_memory():
    layer = distnn.nn.Linear(2, 1)
    layer.weight.data.fill_(1)
    layer.weight.detach().numpy()[0, 0] += 1
    layer.state_dict()["weight"].mul_(3)
    np.asarray(layer.weight.data)[0, 1] += 1
    assert layer.weight.tolist() == [[6, 4]]
    memory = layer.weight[:, 1].untyped_storage()
    assert (memory.data_ptr(), memory.nbytes()) == (layer.weight.data_ptr(), 8)
    assert layer.weight.data_ptr() == layer.weight.data.data_ptr() == layer.weight[:, 1].data_ptr() - 4


def test_old_constructors():
    def run(T):
        x = T.FloatTensor([[1, 2]])
        made = [x, T.Tensor([1, 2]), T.LongTensor([1.0]), T.DoubleTensor(np.ones(2)), T.BoolTensor([0]), T.Tensor()]
        made += [x.new([3]), x.long().new(2, 3).zero_(), T.IntTensor(2, 3).fill_(1), T.Tensor(x.shape).zero_(), x.new()]
        made += [x.type(kind) for kind in (T.LongTensor, T.int32, "torch.DoubleTensor", x.bool().type())]
        kinds = (T.FloatTensor, T.LongTensor, T.Tensor, T.cuda.FloatTensor)
        return made, [[y.type().split(".")[1], *(isinstance(y, kind) for kind in kinds)] for y in made]

    on_both(run)


def test_resizing_and_setting():
    def run(T):
        x, other = T.arange(6.0), T.zeros(2, 2)
        part = x[2:4].resize_(2, 2)
        part += 10
        grown = T.arange(3.0).resize_(2, 4).view(-1)[:3]
        T.empty(0).set_(other).add_(1)
        return x, part, part.storage_offset(), grown, other, T.empty_strided((2, 3), (1, 4)).stride()

    on_both(run)


def test_a_parameter_can_be_reshaped_in_place_without_a_graph():
    def run(T):
        weight = T.nn.Parameter(T.arange(6.0).view(2, 3))
        with T.no_grad():
            weight.t_().unsqueeze_(0)
        weight.square().sum().backward()
        return weight, weight.grad, weight.is_leaf

    on_both(run)


def test_as_strided_stays_within_the_array_that_was_given():
    x = distnn.from_numpy(np.arange(10)[4:7])
    assert x.storage_offset() == 0 and x[1:].detach().as_strided((3,), (1,), 0).tolist() == [4, 5, 6]
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.as_strided((4,), (1,))


class Tagged(distnn.nn.Parameter):
    def __new__(cls, tag):
        parameter = super().__new__(cls, distnn.ones(2))
        parameter.tag = tag
        return parameter


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_equal_and_independent(duplicate):
    base = distnn.arange(24).view(2, 3, 4)
    for x in (base, base.mT, base[:, 1].bfloat16(), base[0, 0, 0], base[:0], base[0].expand(2, 3, 4) > 3):
        twin = duplicate(x)
        assert twin.dtype is x.dtype and distnn.equal(twin, x)
        assert not np.shares_memory(twin.numpy(), x.numpy())
    original = Tagged(["a"])
    twin = duplicate(original)
    twin.sum().backward()
    assert (type(twin), twin.tag, twin.grad.tolist(), original.grad) == (Tagged, ["a"], [1, 1], None)
    assert duplicate((distnn.channels_last, distnn.strided)) == (distnn.channels_last, distnn.strided)
    assert duplicate(distnn.FloatTensor) is distnn.FloatTensor


def test_deepcopy_keeps_aliases_and_gradients():
    def run(T):
        x, leaf, parameter = T.arange(6.0), T.ones(2, requires_grad=True), T.nn.Parameter(T.ones(2))
        (leaf * parameter * 3).sum().backward()
        twins = copy.deepcopy([x[2:].view(2, 2).t(), x, x.detach(), leaf, parameter, parameter])
        twins[0].add_(10)
        return twins, x, twins[3].grad, twins[4].grad, twins[4] is twins[5]

    on_both(run)
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(distnn.ones(1, requires_grad=True) * 2)


def test_a_shallow_copy_shares_memory():
    x = distnn.zeros(2)
    copy.copy(x).add_(1)
    assert x.tolist() == [1, 1]


def test_a_pickled_view_holds_only_its_own_elements():
    assert len(pickle.dumps(distnn.zeros(100_000)[:3])) < 1000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
@pytest.mark.parametrize("as_capsule", [False, True])
@pytest.mark.parametrize(("source", "target"), [(distnn, torch), (torch, distnn)])
def test_dlpack_shares_memory(source, target, as_capsule, dtype):
    x = source.zeros(3, 4, dtype=getattr(source, dtype)).t()[1:]
    shared = target.from_dlpack(source.to_dlpack(x) if as_capsule else x)
    shared[0, 2] = 1
    assert (dtype_name(shared), shared.stride(), x[0, 2].item()) == (dtype, x.stride(), 1)
    del x
    gc.collect()
    assert shared.sum().item() == 1


def test_dlpack_refuses_what_it_cannot_share():
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(distnn.ones(1, requires_grad=True))
    capsule = distnn.to_dlpack(distnn.ones(1))
    distnn.from_dlpack(capsule)
    with pytest.raises(RuntimeError, match="unused"):
        distnn.from_dlpack(capsule)
    with pytest.raises(RuntimeError, match="read-only"):
        distnn.from_dlpack(np.frombuffer(bytes(8))).zero_()


def test_numpy_functions_and_operators_take_tensors():
    x, array = distnn.tensor([1.0, 4.0]), np.array([2, 3], np.float32)
    for result, expected in [
        (array * x, [2, 12]),
        (x - array, [-1, 1]),
        (np.float64(2) * x, [2, 8]),
        (np.sqrt(x), [1, 2]),
    ]:
        assert isinstance(result, distnn.Tensor) and result.tolist() == expected
    assert np.array([x, x]).shape == (2, 2) and np.mean([x[0], x[1]]) == 2.5
    assert distnn.asarray(array).data_ptr() == array.ctypes.data != distnn.asarray(array, copy=True).data_ptr()


def test_compile_returns_its_argument():
    model = distnn.nn.Linear(1, 1)
    assert (
        distnn.compile(model)
        is distnn.compile(model, mode="max-autotune")
        is distnn.compile(dynamic=True)(model)
        is model
    )


def test_a_script_that_checks_for_a_gpu_runs_on_the_cpu(monkeypatch):
    assert not distnn.cuda.is_available() and distnn.cuda.device_count() == distnn.cuda.max_memory_allocated() == 0
    assert not distnn.accelerator.is_available() and distnn.accelerator.current_accelerator() is None
    assert not distnn.backends.mps.is_available()
    monkeypatch.setattr(distnn.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(distnn.backends.cuda.matmul, "allow_tf32", True)
    distnn.cuda.manual_seed_all(0)
    distnn.cuda.empty_cache()
    assert distnn.ones(2, pin_memory=True).pin_memory().to("cpu", non_blocking=True).tolist() == [1, 1]


@pytest.mark.parametrize(
    "use",
    [
        lambda: distnn.ones(1).cuda(),
        lambda: distnn.ones(1, device="cuda"),
        lambda: distnn.cuda.FloatTensor([1]),
        lambda: distnn.cuda.set_device(0),
        lambda: distnn.cuda.synchronize(),
        lambda: distnn.accelerator.set_device_index(0),
    ],
)
def test_what_needs_a_gpu_says_so(use):
    with pytest.raises(RuntimeError, match=r"no CUDA|cpu only|CPU only"):
        use()


@pytest.mark.filterwarnings("ignore:This overload of")
def test_the_older_order_of_arguments_in_hand_written_optimizers():
    def run(T):
        p, g, v = T.randn(5), T.randn(5), T.rand(5) + 1
        return p.add_(-0.1, g).sub(2, g).addcmul_(0.5, g, g).addcdiv_(T.tensor(-0.3), g, v), T.add(p, 3, g)

    on_both(run)
    x = distnn.ones(2)
    for misuse in (lambda: x.add(x, x), lambda: x.add(2, x, alpha=3), lambda: x.addcmul(x, x, 2)):
        with pytest.raises(TypeError, match="takes one factor"):
            misuse()


def test_arrays_of_token_numbers_convert_to_a_given_dtype():
    on_both(lambda T: T.tensor(np.array([1, 50_000], np.uint16), dtype=T.long))


def test_the_helpers_of_user_written_layers():
    from distnn.nn.modules import utils

    assert (utils._pair(3), utils._triple([1, 2, 3])) == ((3, 3), (1, 2, 3))
    state = {"module.a": 1, "b": 2}
    utils.consume_prefix_in_state_dict_if_present(state, "module.")
    assert state == {"a": 1, "b": 2}
    assert type((2,) + distnn.ones(3).shape) is distnn.Size


def test_layers_and_in_place_ops_as_top_level_functions():
    def run(T):
        x = T.max_pool2d(T.conv2d(T.randn(1, 2, 6, 6), T.randn(4, 2, 3, 3)), 2)
        T.clamp_(T.relu_(x), max=2)
        return x, T.detach(T.layer_norm(T.dropout(x, p=0.5, train=False), (4, 2, 2)))

    on_both(run)
    distnn.set_default_device("cpu")
    with pytest.raises(RuntimeError, match="cpu only"):
        distnn.set_default_device("cuda")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_writes_to_shared_memory(method):
    layer = distnn.nn.Linear(2, 3)
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    assert not layer.bias.is_shared() and layer.share_memory().bias.is_shared()
    # Source text, since a function of this file would have the child import PyTorch.
    arguments = "layer.bias.data *= 2; column *= 2", {"layer": layer, "column": layer.weight.data[1:, 1]}
    process = multiprocessing.get_context(method).Process(target=exec, args=arguments)
    process.start()
    process.join()
    weight[1:, 1] *= 2
    assert layer.weight.equal(weight) and layer.bias.equal(bias * 2)
    assert not pickle.loads(pickle.dumps(layer)).bias.is_shared()


def test_assert_close_passes_and_fails_where_pytorch_does():
    def run(T):
        x, nan = T.ones(2, 2), T.tensor(T.nan)
        pairs = [(x, x + 5e-6), (x, x + 5e-5), (x, x.double()), (x, x[0]), (nan, nan), (1.0, 1 + 1e-6), ([x], [x, x])]
        pairs += [({"a": [x]}, {"a": [x * 2]}), (x.long(), x.long()), (x.numpy(), x.numpy()), (x.half(), x.half() + 1)]
        verdicts = []
        for options in ({}, {"rtol": 0, "atol": 1e-3, "equal_nan": True, "check_dtype": False}):
            for actual, expected in pairs:
                try:
                    verdicts.append(T.testing.assert_close(actual, expected, **options))
                except AssertionError:
                    verdicts.append("differs")
        return verdicts

    assert run(distnn) == run(torch)
    with pytest.raises(AssertionError, match=r"1 of 2 .* at \(1,\), is 2.0 where 3.0"):
        distnn.testing.assert_close(distnn.tensor([1.0, 2]), distnn.tensor([1.0, 3]))
