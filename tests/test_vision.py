"""Transforms, grids and models. Tensor transforms are held to Pillow's, and random draws to PyTorch's generator."""

import colorsys
import io
import math
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import distnn
from distnn.vision import models, transforms, utils
from distnn.vision.transforms import InterpolationMode
from distnn.vision.transforms import functional as F
from oracle import assert_same

PIXELS = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
NOISE = Image.fromarray(PIXELS)
SMOOTH = NOISE.resize((48, 36), Image.Resampling.BILINEAR)


def levels(image):
    return (image if isinstance(image, distnn.Tensor) else F.pil_to_tensor(image)).numpy().astype(int)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK", "I", "F"])
def test_conversions_of_every_mode(mode):
    image = NOISE.convert(mode)
    planes = torch.tensor(np.array(image, np.uint8 if mode == "1" else None)).view(12, 16, -1).permute(2, 0, 1)
    expected = planes.bool().float() if mode == "1" else planes / 255 if planes.dtype == torch.uint8 else planes
    assert_same(F.to_tensor(image), expected, tolerance=1e-9)
    assert F.get_dimensions(image) == list(planes.shape) and F.get_image_size(image) == [16, 12]
    if mode not in ("P", "1"):
        assert F.to_pil_image(F.pil_to_tensor(image), mode) == image
    padded = F.pad(image, (1, 2), padding_mode="edge")
    assert F.crop(padded, 2, 1, 12, 16).convert("RGB") == image.convert("RGB")


def test_arrays_are_copied_and_only_bytes_are_scaled():
    floats = np.ones((2, 3), np.float64)
    assert F.to_tensor(floats).add_(1).tolist() == [[[2] * 3] * 2] and floats.max() == 1
    assert F.to_pil_image(F.to_tensor(PIXELS[::-1]) + 1e-4) == F.vflip(NOISE)


def test_dtypes_keep_black_and_white():
    for source in (distnn.tensor([0, 255], dtype=distnn.uint8), distnn.tensor([0.0, 1.0])):
        assert F.convert_image_dtype(source, distnn.float64).tolist() == [0, 1]
        assert F.convert_image_dtype(F.convert_image_dtype(source, distnn.int16), distnn.uint8).tolist() == [0, 255]


def test_normalize():
    images, mean, std = distnn.rand(2, 3, 4, 5), [0.1, 0.2, 0.3], np.array([1, 2, 4])
    expected = (torch.tensor(images.numpy()) - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    assert_same(transforms.Normalize(distnn.tensor(mean), std)(images), expected)
    assert F.normalize(images, mean, std, inplace=True) is images
    assert_same(images, expected)
    inputs = [distnn.rand(shape, dtype=distnn.float64).add(1).requires_grad_() for shape in ((2, 2, 2), (2,), (2,))]
    assert distnn.autograd.gradcheck(F.normalize, inputs)


@pytest.mark.parametrize(
    ("transform", "size", "tolerance"),
    [
        (transforms.Resize(20), (20, 26), 1),
        (transforms.Resize([30], max_size=32), (24, 32), 1),
        (transforms.Resize((50, 17), Image.Resampling.BICUBIC), (50, 17), 2),
        (transforms.Resize((12, 16), InterpolationMode.NEAREST_EXACT), (12, 16), 0),
        (transforms.CenterCrop((41, 21)), (41, 21), 0),
        (transforms.Pad((1, -2, 3, 4), fill=7), (38, 52), 0),
        (transforms.Pad((2, 3), padding_mode="symmetric"), (42, 52), 0),
        (transforms.Pad((-1, 2, 3, -4), padding_mode="reflect"), (34, 50), 0),
        (transforms.RandomCrop(44, 2, pad_if_needed=True), (44, 44), 0),
        (transforms.RandomResizedCrop(9), (9, 9), 1),
        (transforms.RandomResizedCrop(9, (1, 1), (3, 4)), (9, 9), 1),
        (transforms.RandomOrder([transforms.RandomHorizontalFlip(1), transforms.RandomVerticalFlip(1)]), (36, 48), 0),
        (transforms.RandomApply([transforms.Grayscale(3)], 1), (36, 48), 1),
        (transforms.RandomChoice([transforms.Grayscale(), abs], [1, 0]), (36, 48), 1),
        (transforms.ColorJitter(0.4, 0.4, 0.4), (36, 48), 4),
        (transforms.ColorJitter(hue=(0.2, 0.2)), (36, 48), 12),
        (transforms.RandomRotation((90, 90), expand=True), (48, 36), 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_tensors_and_their_batches_agree_with_pillow(transform, size, tolerance):
    tensor, results = F.pil_to_tensor(SMOOTH), []
    for image in (SMOOTH, tensor, distnn.stack([tensor] * 2)):
        distnn.manual_seed(0)
        results.append(levels(pickle.loads(pickle.dumps(transform))(image)))
    pillow, single, batch = results
    assert pillow.shape == single.shape and pillow.shape[1:] == size
    assert np.abs(pillow - single).max() <= tolerance and np.array_equal(batch[1], single)


@pytest.mark.parametrize(
    "transform",
    [
        transforms.RandomRotation(60, expand=True, fill=(1, 2, 3)),
        transforms.RandomRotation(60, center=(5, 9)),
        transforms.RandomAffine(40, (0.1, 0.2), (0.8, 1.2), (-9, 9, -20, 20), fill=200),
    ],
)
def test_warps_agree_with_pillow_but_for_ties(transform):
    pillow = levels(transform(SMOOTH))
    distnn.manual_seed(0)
    assert (levels(transform(F.pil_to_tensor(SMOOTH))) != pillow).mean() < 0.01


def test_geometry_goes_the_right_way():
    ramp = distnn.arange(25.0).view(1, 5, 5)
    assert np.array_equal(F.rotate(ramp, 90)[0], np.rot90(ramp[0].numpy()))
    assert np.array_equal(F.affine(ramp, 90, (0, 0), 1, 0)[0], np.rot90(ramp[0].numpy(), -1))
    assert F.affine(ramp, 0, (2, 1), 1, 0)[0, 1].tolist() == [0, 0, 0, 1, 2]
    assert F.center_crop(ramp, (2, 8)).tolist() == [[[0, 10, 11, 12, 13, 14, 0, 0], [0, 15, 16, 17, 18, 19, 0, 0]]]
    assert F.pad(ramp[:, :1], (2, 0), padding_mode="reflect").tolist() == [[[2, 1, 0, 1, 2, 3, 4, 3, 2]]]


def test_hue_and_blur_follow_their_definitions():
    colours = distnn.rand(3, 20, 1, dtype=distnn.float64)
    turned = [
        colorsys.hsv_to_rgb((h - 0.3) % 1, s, v) for h, s, v in map(colorsys.rgb_to_hsv, *colours[..., 0].tolist())
    ]
    np.testing.assert_allclose(F.adjust_hue(colours, -0.3)[..., 0].T, turned, atol=1e-12)
    point = distnn.zeros(1, 5, 7).index_put((distnn.tensor(0), distnn.tensor(2), distnn.tensor(3)), distnn.tensor(1.0))
    taps = np.exp([-0.5, 0, -0.5])
    np.testing.assert_allclose(transforms.GaussianBlur((3, 1), 1)(point)[0, 2, 2:5], taps / taps.sum(), rtol=1e-6)
    assert F.gaussian_blur(NOISE, 1) == NOISE


def test_random_transforms_draw_pytorchs_numbers():
    def box(scale, ratio):
        area = 36 * 48 * torch.empty(1).uniform_(*scale).item()
        aspect = torch.empty(1).uniform_(*torch.tensor(ratio).log().tolist()).exp().item()
        return round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))

    def corner(height, width):
        return torch.randint(37 - height, (1,)).item(), torch.randint(49 - width, (1,)).item()

    for _ in range(20):
        assert (transforms.RandomHorizontalFlip(0.4)(SMOOTH) != SMOOTH) == bool(torch.rand(1) < 0.4)
        assert transforms.RandomCrop.get_params(SMOOTH, (36, 9)) == (*corner(36, 9), 36, 9)
        width, height = box((0.1, 0.3), (0.5, 2))
        expected = (*corner(height, width), height, width)
        assert transforms.RandomResizedCrop.get_params(SMOOTH, (0.1, 0.3), (0.5, 2)) == expected
        torch.rand(1)
        height, width = box((0.1, 0.2), (0.5, 2))
        noise, (top, left), erased = torch.randn(3, height, width), corner(height, width), torch.zeros(3, 36, 48)
        erased[:, top : top + height, left : left + width] = noise
        assert_same(transforms.RandomErasing(1, (0.1, 0.2), (0.5, 2), "random")(distnn.zeros(3, 36, 48)), erased)


@pytest.mark.parametrize(
    ("mistake", "error", "says"),
    [
        (lambda: F.to_tensor(distnn.ones(3)), TypeError, "PIL Image or ndarray"),
        (lambda: F.normalize(NOISE, 0, 1), TypeError, "float tensor"),
        (lambda: F.normalize(distnn.ones(1, 2, 2), [0] * 3, [1] * 3), RuntimeError, "channels"),
        (lambda: F.normalize(distnn.ones(1, 2, 2), 0, 0), ValueError, "zero"),
        (lambda: F.resize(PIXELS, 4), TypeError, "ndarray"),
        (lambda: F.to_pil_image(distnn.ones(5, 2, 2)), ValueError, "5 channels"),
        (lambda: F.pad(NOISE, (1, 2, 3)), ValueError, r"\(1, 2, 3\)"),
        (lambda: transforms.RandomCrop(13)(NOISE), ValueError, "larger than"),
        (lambda: transforms.ColorJitter(brightness=-1), ValueError, "brightness"),
        (lambda: models.get_model("resnet19"), ValueError, "resnet18"),
        (lambda: models.resnet18(weights="DEFAULT"), ValueError, "downloads no weights"),
    ],
)
def test_mistakes_are_named(mistake, error, says):
    with pytest.raises(error, match=says):
        mistake()


def test_grids():
    images = distnn.arange(6.0).view(3, 1, 1, 2)
    grid = utils.make_grid(images, nrow=2, padding=1, pad_value=9)
    assert grid.shape == (3, 5, 7) and grid[2, 1::2].tolist() == [[9, 0, 1, 9, 2, 3, 9], [9, 4, 5, 9, 9, 9, 9]]
    assert utils.make_grid(list(images), padding=0, normalize=True, scale_each=True)[0].tolist() == [[0, 1] * 3]
    assert utils.make_grid(images, padding=0, normalize=True, value_range=(1, 3))[0].tolist() == [[0, 0, 0.5, 1, 1, 1]]
    utils.save_image(F.to_tensor(NOISE).requires_grad_(), file := io.BytesIO(), "png")
    assert np.array_equal(Image.open(file), PIXELS)


def reference_resnet(state, x):
    """From a state dict, with PyTorch's functions."""
    functional = torch.nn.functional

    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2, groups=x.shape[1] // weight.shape[1])
        return functional.batch_norm(
            x, *(state[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        )

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in [key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")]:
        depth, y = 3 if f"{block}.conv3.weight" in state else 2, x
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        for step in range(1, depth + 1):
            y = unit(y, f"{block}.conv{step}", f"{block}.bn{step}", stride if step == depth - 1 else 1)
            y = y.relu() if step < depth else y
        if f"{block}.downsample.0.weight" in state:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


@pytest.mark.parametrize(("name", "parameters"), [("resnet18", 11_689_512), ("resnext50_32x4d", 25_028_904)])
def test_resnets(tmp_path, name, parameters):
    distnn.save(models.get_model(name).state_dict(), path := tmp_path / "weights.pth")
    model, images = models.get_model(name, weights=path).eval(), torch.randn(2, 3, 33, 40)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert_same(
        model(distnn.tensor(images.numpy())).detach(), reference_resnet(torch.load(path), images), tolerance=1e-4
    )


def test_resnet_options():
    options = {"zero_init_residual": True, "replace_stride_with_dilation": [False, True, True]}
    model = models.ResNet(models.resnet.Bottleneck, [1, 1, 2, 1], 3, width_per_group=8, **options)
    convolutions = [block.conv2 for block in (*model.layer3, *model.layer4)]
    assert [(conv.stride[0], conv.dilation[0]) for conv in convolutions] == [(1, 1), (1, 2), (1, 2)]
    assert not model.layer2[0].bn3.weight.any() and model.layer2[0].bn2.weight.all()
