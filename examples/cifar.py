"""Classify CIFAR-10 with a small residual network, in one process or on several ranks, and log to TensorBoard.

    python examples/cifar.py
    distnn launch -n 4 examples/cifar.py
    tensorboard --logdir runs

It needs `pip install "distnn[vision,tensorboard]"`, and downloads the data (170 MB) unless --data holds it.
CIFAR-10 is by Krizhevsky, Nair and Hinton.
"""

import argparse
import sys
from pathlib import Path

from tqdm import tqdm

import distnn
from distnn import distributed as dist
from distnn import nn, optim
from distnn.parallel import DistributedDataParallel, global_mean
from distnn.utils.data import DataLoader, DistributedLoader
from distnn.utils.tensorboard import SummaryWriter
from distnn.vision import datasets, transforms
from distnn.vision.utils import make_grid

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.branch = nn.Sequential(convolution(channels, channels), convolution(channels, channels))

    def forward(self, x):
        return x + self.branch(x)


def network(width, classes):
    return nn.Sequential(  # (batch, 3, 32, 32)
        convolution(3, width),
        convolution(width, 2 * width),
        nn.MaxPool2d(2),
        Residual(2 * width),  # (batch, 2 * width, 16, 16)
        convolution(2 * width, 4 * width),
        nn.MaxPool2d(2),
        convolution(4 * width, 8 * width),
        nn.MaxPool2d(2),
        Residual(8 * width),  # (batch, 8 * width, 4, 4)
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8 * width, classes),  # (batch, classes)
    )


def load(folder):
    plain = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    varied = transforms.Compose([transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), plain])
    return (
        datasets.CIFAR10(folder, train=True, transform=varied, download=True),
        datasets.CIFAR10(folder, train=False, transform=plain, download=True),
    )


def train_epoch(model, loader, optimizer, schedule, title):
    """The mean loss."""
    model.train()
    total, count = 0.0, 0
    for images, labels in tqdm(loader, title, leave=False, disable=dist.get_rank() > 0 or not sys.stderr.isatty()):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        schedule.step()
        total, count = total + loss.item() * loader.count, count + loader.count
    return global_mean(total, count)


@distnn.no_grad()
def accuracy(model, dataset):
    model.eval()
    loader, correct, count = DistributedLoader(dataset, batch_size=256), 0, 0
    for images, labels in loader:
        correct += (model(images).argmax(1) == labels)[: loader.count].sum().item()
        count += loader.count
    return global_mean(correct, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder that holds cifar-10-batches-py")
    parser.add_argument("--logdir", type=Path, default=Path("runs/cifar"), help="for TensorBoard's files")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=128, help="samples a step, over all ranks")
    parser.add_argument("--lr", type=float, default=0.1, help="the learning rate's peak")
    parser.add_argument("--width", type=int, default=32, help="channels of the first layer")
    parser.add_argument("--workers", type=int, default=0, help="loader processes for each rank")
    options = parser.parse_args()

    dist.init_process_group()
    train_set, test_set = load(options.data)
    loader = DistributedLoader(train_set, options.batch_size, shuffle=True, num_workers=options.workers)
    distnn.manual_seed(dist.get_rank())  # ranks crop differently; the wrapper gives all of them rank 0's weights
    model = DistributedDataParallel(network(options.width, len(train_set.classes)), loader=loader)
    optimizer = optim.SGD(model.parameters(), options.lr, momentum=0.9, weight_decay=5e-4, nesterov=True)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, options.lr, total_steps=options.epochs * len(loader))

    writer = SummaryWriter(options.logdir) if dist.get_rank() == 0 else None
    if writer:
        images, _ = next(iter(DataLoader(train_set, batch_size=32)))
        writer.add_image("train/samples", make_grid(images, normalize=True))
    for epoch in range(1, options.epochs + 1):
        title = f"epoch {epoch}/{options.epochs}"
        loss, score = train_epoch(model, loader, optimizer, schedule, title), accuracy(model, test_set)
        if writer:
            print(f"{title}  loss {loss:.4f}  test accuracy {score:.3f}")
            writer.add_scalar("train/loss", loss, epoch)
            writer.add_scalar("test/accuracy", score, epoch)
            writer.add_histogram("classifier/weight", model.module[-1].weight, epoch)
            writer.flush()
    if writer:
        writer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
