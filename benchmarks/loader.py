"""Time an epoch of in-memory images through DataLoader with ToTensor and Normalize, beside PyTorch's loader.

    python benchmarks/loader.py --data data --workers 0 2

--data holds FashionMNIST/raw. Without it the images are random bytes of Fashion-MNIST's shape, which take as long.
PyTorch's side does for each sample what torchvision's dataset and transforms do. The target is a ratio of 2.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import distnn
from distnn.vision import datasets, transforms

MEAN, STD = (0.286,), (0.353,)


class PerSample:
    """A dataset as users write one, which no loader can read a batch at a time."""

    def __init__(self, data, targets, transform):
        self.data, self.targets, self.transform = data, targets, transform

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index].numpy())), int(self.targets[index])

    def __len__(self):
        return len(self.data)


def pytorch_transform(image):
    pixels = torch.from_numpy(np.array(image)).view(image.height, image.width, 1)
    planes = pixels.permute(2, 0, 1).contiguous().to(torch.float32).div(255)
    return planes.sub_(torch.as_tensor(MEAN).view(-1, 1, 1)).div_(torch.as_tensor(STD).view(-1, 1, 1))


def write_random_images(root, count):
    folder = Path(root, "FashionMNIST", "raw")
    folder.mkdir(parents=True)
    for name, shape, high in (("images-idx3", (count, 28, 28), 256), ("labels-idx1", (count,), 10)):
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        values = np.random.default_rng(0).integers(high, size=shape, dtype=np.uint8)
        (folder / f"train-{name}-ubyte").write_bytes(header + values.tobytes())


def epoch(T, dataset, options, workers):
    """The best time, and the first batch."""
    loader, times = T.utils.data.DataLoader(dataset, options.batch_size, shuffle=True, num_workers=workers), []
    T.manual_seed(0)
    first = [part.numpy() for part in next(iter(loader))]
    for _ in range(options.repeats):
        start = time.perf_counter()
        for _ in loader:
            pass
        times.append(time.perf_counter() - start)
    return min(times), first


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--workers", type=int, nargs="+", default=[0])
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    with tempfile.TemporaryDirectory() as scratch:
        if options.data is None:
            write_random_images(scratch, 60_000)
        built_in = datasets.FashionMNIST(options.data or scratch, transform=transform)
    arrays = built_in.data.numpy(), built_in.targets.numpy()
    theirs = PerSample(*map(torch.from_numpy, arrays), pytorch_transform)
    ours = {"FashionMNIST": built_in, "a user's dataset": PerSample(built_in.data, built_in.targets, transform)}
    print(f"{'dataset':18}{'workers':>8}{'distnn s':>10}{'PyTorch s':>11}{'ratio':>7}")
    for workers in options.workers:
        baseline, expected = epoch(torch, theirs, options, workers)
        for name, dataset in ours.items():
            seconds, batch = epoch(distnn, dataset, options, workers)
            for pair in zip(batch, expected):
                np.testing.assert_allclose(*pair, rtol=1e-6)
            print(f"{name:18}{workers:8}{seconds:10.2f}{baseline:11.2f}{baseline / seconds:7.1f}")


if __name__ == "__main__":
    main()
