"""Functions of a Pillow image, or of a tensor (..., channels, height, width)."""

from distnn.vision.transforms.functional.colour import (
    adjust_brightness,
    adjust_contrast,
    adjust_hue,
    adjust_saturation,
    gaussian_blur,
    normalize,
    rgb_to_grayscale,
    to_grayscale,
)
from distnn.vision.transforms.functional.conversion import (
    convert_image_dtype,
    get_dimensions,
    get_image_num_channels,
    get_image_size,
    pil_to_tensor,
    to_pil_image,
    to_tensor,
)
from distnn.vision.transforms.functional.geometry import (
    InterpolationMode,
    center_crop,
    crop,
    erase,
    hflip,
    pad,
    resize,
    resized_crop,
    vflip,
)
from distnn.vision.transforms.functional.warping import affine, rotate
