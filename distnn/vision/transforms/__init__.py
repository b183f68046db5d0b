"""Transforms of Pillow images and of tensors (..., channels, height, width), which draw torchvision's numbers."""

from distnn.vision.transforms import functional
from distnn.vision.transforms.colour import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    Normalize,
    RandomErasing,
    RandomGrayscale,
)
from distnn.vision.transforms.combining import Compose, Lambda, RandomApply, RandomChoice, RandomOrder
from distnn.vision.transforms.conversion import ConvertImageDtype, PILToTensor, ToPILImage, ToTensor
from distnn.vision.transforms.functional import InterpolationMode
from distnn.vision.transforms.geometry import (
    CenterCrop,
    Pad,
    RandomAffine,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRotation,
    RandomVerticalFlip,
    Resize,
)
