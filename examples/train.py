"""Train a convolutional network on real images, in one process or on several ranks.

    python examples/train.py
    distnn launch -n 4 examples/train.py
    distnn launch -n 2 examples/train.py --dataset fashion-mnist --data data/fashion-mnist

The default data set is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).
Fashion-MNIST is by Zalando Research (Xiao, Rasul and Vollgraf).
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

import distnn
from distnn import distributed as dist
from distnn import nn
from distnn.parallel import DistributedDataParallel
from distnn.utils.data import DistributedLoader, TensorDataset


def load_digits():
    from sklearn import datasets

    digits = datasets.load_digits()
    test, train = np.split(np.random.RandomState(0).permutation(len(digits.target)), [360])
    return [(digits.images[part] / 16, digits.target[part]) for part in (train, test)]


def load_fashion(folder):
    from distnn.vision.datasets import FashionMNIST

    class InFolder(FashionMNIST):
        raw_folder = str(folder)  # the files themselves are there, not in FashionMNIST/raw

    parts = [InFolder(folder, train=train, download=True) for train in (True, False)]
    return [(part.data.numpy() / np.float32(255), part.targets.numpy()) for part in parts]


def as_dataset(images, labels):
    return TensorDataset(
        distnn.tensor(images[:, None], dtype=distnn.float32), distnn.tensor(labels, dtype=distnn.int64)
    )


def network(side, dropout):
    return nn.Sequential(  # (batch, 1, side, side)
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),  # (batch, 32, side / 2, side / 2)
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),  # (batch, 64, side / 4, side / 4)
        nn.Flatten(),
        nn.Linear(64 * (side // 4) ** 2, 128),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(128, 10),  # (batch, 10)
    )


@distnn.no_grad()
def accuracy(model, dataset):
    model.eval()
    loader, correct = DistributedLoader(dataset, batch_size=512), distnn.tensor(0)
    for images, labels in loader:
        correct += (model(images).argmax(1) == labels)[: loader.count].sum()
    dist.all_reduce(correct)
    return correct.item() / len(dataset)


def train(model, loader, epochs):
    optimizer, criterion = distnn.optim.Adam(model.parameters()), nn.CrossEntropyLoss()
    is_first = dist.get_rank() == 0
    for epoch in range(epochs):
        model.train()
        optimizer.param_groups[0]["lr"] = 1.5e-3 * (1 + math.cos(math.pi * epoch / epochs))
        title, total = f"epoch {epoch + 1}/{epochs}", distnn.tensor(0.0)
        for images, labels in tqdm(loader, title, leave=False, disable=not (is_first and sys.stderr.isatty())):
            optimizer.zero_grad()
            loss = criterion(model(images), labels)
            loss.backward()
            optimizer.step()
            total += loss.item() * loader.count
        dist.all_reduce(total)
        if is_first:
            print(f"{title}  loss {total / len(loader.dataset):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", choices=["digits", "fashion-mnist"], default="digits")
    parser.add_argument("--data", type=Path, default=Path("data/fashion-mnist"), help="folder of the four IDX files")
    parser.add_argument("--epochs", type=int, help="default: 30 for digits, 4 for fashion-mnist")
    parser.add_argument("--batch-size", type=int, default=128, help="samples a step, over all ranks")
    parser.add_argument("--dropout", type=float, default=0.25)
    options = parser.parse_args()

    dist.init_process_group()
    is_digits = options.dataset == "digits"
    parts = load_digits() if is_digits else load_fashion(options.data)
    train_set, test_set = (as_dataset(*part) for part in parts)
    loader = DistributedLoader(train_set, options.batch_size, shuffle=True, seed=0)

    distnn.manual_seed(0)
    model = DistributedDataParallel(network(train_set[0][0].shape[-1], options.dropout), loader=loader)
    train(model, loader, (30 if is_digits else 4) if options.epochs is None else options.epochs)
    score = accuracy(model, test_set)
    if dist.get_rank() == 0:
        print(f"test accuracy {score:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
