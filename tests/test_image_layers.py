"""Pools, padding, interpolation and grids over many shapes and both layouts; and the modules' surface."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distnn
from distnn.nn.functional.grids import grid_sampler
from distnn_kernels.cpu import FUSED
from distnn_kernels.interpolation import Sampling
from oracle import Case, assert_same, check, floats, on_both
from test_kernels import operand, with_gradients

FORMS = st.sampled_from(["float32", "private"])


@st.composite
def images(draw, least=1):
    axes = draw(st.integers(1, 3))
    space = draw(st.tuples(*[st.integers(least, [300, 40, 9][axes - 1])] * axes))
    return draw(st.sampled_from([1, 3])), draw(st.sampled_from([1, 3, 9, 16, 70])), *space


def per_axis(data, shape, choices):
    """`choices(size)` gives a strategy for each spatial axis."""
    return data.draw(st.tuples(*map(choices, shape[2:])))


def agree(name, shape, form, *args, **kwargs):
    check(Case(name, lambda T, x: getattr(T.nn.functional, name)(x, *args, **kwargs), floats(*shape)), form)


@given(st.data(), images(least=7), FORMS, st.booleans(), st.booleans())
def test_sliding_pools(data, shape, form, ceil_mode, count_include_pad):
    taps, stride, dilation = (per_axis(data, shape, lambda size, most=most: st.integers(1, most)) for most in (4, 3, 2))
    padding = [data.draw(st.integers(0, count // 2)) for count in taps]
    agree(f"avg_pool{len(taps)}d", shape, form, taps, stride, padding, ceil_mode, count_include_pad)
    agree(f"max_pool{len(taps)}d", shape, form, taps, stride, padding, dilation, ceil_mode, True)


@given(st.data(), images(), FORMS)
def test_adaptive_pools(data, shape, form):
    sizes = per_axis(data, shape, lambda size: st.integers(1, size + 2))
    agree(f"adaptive_avg_pool{len(sizes)}d", shape, form, sizes)
    agree(f"adaptive_max_pool{len(sizes)}d", shape, form, sizes, True)


@given(st.data(), images(least=4), FORMS, st.sampled_from(["constant", "reflect", "replicate", "circular"]))
def test_padding(data, shape, form, mode):
    margins = per_axis(data, shape, lambda size: st.tuples(*[st.integers(-1, size - 1)] * 2))
    agree("pad", shape, form, [size for pair in margins[::-1] for size in pair], mode)


@given(st.data(), images(), FORMS, st.booleans())
def test_interpolation(data, shape, form, by_factor):
    linear = {"mode": ["linear", "bilinear", "trilinear"][len(shape) - 3]}
    choices = [{"mode": "nearest"}, {"mode": "nearest-exact"}, linear, linear | {"align_corners": True}]
    if len(shape) == 4:
        choices += [{"mode": "bicubic"}, {"mode": "bicubic", "antialias": True}, linear | {"antialias": True}]
    options = data.draw(st.sampled_from(choices))
    if by_factor and min(shape[2:]) > 2:
        extent = {"scale_factor": per_axis(data, shape, lambda size: st.sampled_from([0.5, 0.75, 1.5, 2]))}
    else:
        extent = {"size": per_axis(data, shape, lambda size: st.integers(1, 2 * size))}
    # A float32 position near 300 is only good to 3e-5 of a pixel, and a fused multiply-add rounds it differently.
    with mock.patch.dict("oracle.TOLERANCES", float32=3e-4):
        agree("interpolate", shape, form, **options, **extent)


@pytest.mark.parametrize("form", ["float32", "private"])
def test_lines_too_long_for_the_stack(form):
    agree("avg_pool2d", (1, 2, 3, 140_000), form, (2, 3), (1, 2))


@given(images(least=3), st.booleans(), st.booleans())
def test_resampling_stays_in_bounds(shape, channels_last, at_start):
    def run(T):
        x = operand(T, shape, "float32", [0, *range(2, len(shape)), 1] if channels_last else None, at_start)
        return with_gradients(T, T.nn.functional.pad(x, (2, 1) * (len(shape) - 2), "replicate"), x)

    on_both(run)


def test_padding_does_not_spread_infinities():
    x = np.arange(40, dtype=np.float32).reshape(1, 2, 20)
    x[0, 0, 1], x[0, 1, 7] = np.inf, np.nan
    on_both(lambda T: T.nn.functional.pad(T.from_numpy(x), (3, 3), "reflect"))


@pytest.mark.parametrize("name", ["upsample", "upsample_nearest", "upsample_bilinear"])
def test_old_names_warn_and_work(name):
    with pytest.warns(UserWarning, match=f"{name}` is deprecated"):
        agree(name, (2, 3, 5, 4), "float32", scale_factor=2)


def test_bytes_resize_to_the_nearest_level():
    x = distnn.randint(256, (2, 3, 9, 11)).to(distnn.uint8)
    resized, exact = (distnn.nn.functional.interpolate(y, (14, 5), mode="bicubic") for y in (x, x.float()))
    assert resized.dtype is distnn.uint8
    assert (resized - exact.clamp(0, 255)).abs().max() <= 0.5


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample_as_a_composition(mode, padding, align_corners):
    def sample(T, x, grid):
        return T.nn.functional.grid_sample(x, grid, mode, padding, align_corners)

    with mock.patch.dict(FUSED):
        del FUSED["grid_sample"]
        for space in [(5, 7), (1, 2)]:
            check(Case(mode, sample, floats(2, 3, *space), floats(2, 6, 4, 2), second=False), "float64")


def test_grid_sample_has_second_derivatives():
    x, grid = (distnn.rand(shape, dtype=distnn.float64, requires_grad=True) for shape in [(1, 2, 3, 4), (1, 2, 2, 2)])
    assert distnn.autograd.gradgradcheck(lambda *inputs: grid_sampler(*inputs, Sampling(2, "zeros", False)), (x, grid))


def test_wild_grids_read_nothing_outside_the_image():
    grid = distnn.tensor([[[[1e30, 0], [0, -1e30], [np.nan, 0], [0, np.inf]]]])
    result = distnn.nn.functional.grid_sample(distnn.ones(1, 19, 3, 3), grid, align_corners=False)
    np.testing.assert_array_equal(result[0, 0, 0].numpy(), [0, 0, np.nan, np.nan])


def test_images_stay_channels_last():
    nn = distnn.nn
    x = nn.Conv2d(3, 16, 3)(distnn.rand(2, 3, 10, 10))
    for layer in [
        nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3), nn.AdaptiveMaxPool2d(3), nn.ZeroPad2d(1), nn.ReflectionPad2d(1),
        nn.Upsample(scale_factor=2), nn.PixelShuffle(2), nn.ChannelShuffle(4), nn.ConvTranspose2d(16, 4, 2),
    ]:  # fmt: skip
        assert layer(x)._private and x._private, layer


def test_pad_layer():
    x = distnn.rand(2, 3, 4)
    for arguments in [((1, 2, 0, 1), "constant", 7.0), ((2, 1), "reflect")]:
        assert distnn.equal(distnn.nn.Pad(*arguments)(x), distnn.nn.functional.pad(x, *arguments))
    assert repr(distnn.nn.Pad((1, 2), value=3)) == "Pad(padding=(1, 2), mode='constant', value=3)"


@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        ("Conv1d", (4, 6, 3, 1, "same", 2, 2, False, "circular"), (2, 4, 9)),
        ("Conv3d", (2, 3, (1, 2, 3), 2, 1), (2, 4, 5, 6)),
        ("ConvTranspose1d", (4, 6, 3), (2, 4, 9)),
        ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2, True, 2), (2, 4, 5, 5)),
        ("MaxPool2d", (3, 2, 1), (2, 4, 5, 5)),
        ("AvgPool1d", (2,), (2, 4, 9)),
        ("AvgPool3d", (2, 1, 1, True, False, 3), (2, 4, 5, 6)),
        ("LPPool2d", (2, 3, 1), (2, 4, 5, 5)),
        ("AdaptiveAvgPool2d", ((None, 2),), (2, 4, 5, 5)),
        ("AdaptiveMaxPool1d", (4, True), (2, 4, 9)),
        ("FractionalMaxPool2d", ((2, 3), None, 0.6, True), (2, 4, 11, 9)),
        ("FractionalMaxPool3d", (2, (3, 1, 4), None, True), (2, 7, 5, 9)),
        ("MaxUnpool2d", (2,), None),
        ("ZeroPad2d", (1,), (2, 4, 5, 5)),
        ("ConstantPad1d", ((1, 2), 3.5), (2, 4, 9)),
        ("ReplicationPad3d", (2,), (2, 4, 5, 6)),
        ("CircularPad2d", ((1, 0, 2, 1),), (2, 4, 5, 5)),
        ("Upsample", (None, (2, 3), "bicubic"), (2, 4, 5, 5)),
        ("UpsamplingNearest2d", (7,), (2, 4, 5, 5)),
        ("UpsamplingBilinear2d", (None, 2), (2, 4, 5, 5)),
        ("PixelShuffle", (2,), (2, 4, 5, 5)),
        ("PixelUnshuffle", (5,), (2, 4, 5, 5)),
        ("ChannelShuffle", (2,), (2, 4, 9)),
        ("Unfold", (2, 1, 1, 2), (2, 4, 5, 5)),
        ("Fold", ((4, 4), 2), (2, 4, 9)),
    ],
)
def test_modules_match(name, args, shape):
    def run(T):
        T.manual_seed(1)
        module = getattr(T.nn, name)(*args)
        settings = [key for key in vars(torch_module) if not key.startswith("_")]
        described = repr(module), {key: repr(getattr(module, key)) for key in settings}
        return described, dict(module.state_dict()), shape and module(T.rand(shape))

    torch_module = getattr(torch.nn, name)(*args)
    assert_same(run(distnn), run(torch))


def test_dtypes_under_autocast():
    def run(T):
        F, images, volumes = T.nn.functional, T.ones(1, 2, 4, 4), T.ones(1, 2, 4, 4, 4).bfloat16()
        with T.amp.autocast("cpu"):
            results = [F.conv2d(images, T.ones(2, 2, 3, 3)), F.conv_transpose3d(volumes, T.ones(2, 2, 1, 1, 1))]
            results += [F.avg_pool3d(volumes, 2), F.max_pool3d(volumes, 2), F.max_pool2d(volumes[0], 2)]
            results += [F.pad(volumes[0], (1, 1, 1, 1), mode) for mode in ("reflect", "replicate", "circular")]
            return [*results, F.grid_sample(volumes[0], T.zeros(2, 1, 1, 2), align_corners=True)]

    on_both(run)
