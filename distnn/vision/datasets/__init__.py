"""Datasets of (Pillow image, class number), in torchvision's folder layouts."""

from distnn.vision.datasets.cifar import CIFAR10, CIFAR100
from distnn.vision.datasets.fake import FakeData
from distnn.vision.datasets.folder import DatasetFolder, ImageFolder
from distnn.vision.datasets.mnist import MNIST, FashionMNIST
from distnn.vision.datasets.vision import VisionDataset
