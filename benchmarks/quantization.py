"""Train small models on Fashion-MNIST, quantize them, and compare size, accuracy and speed with PyTorch's int8."""

import argparse
import gzip
import io
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import distnn


def perceptron(nn):
    layers = [nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers), [["1", "2"], ["3", "4"]]


def convnet(nn):
    def stage(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*stage(1, 32), *stage(32, 64), *head), [["0", "1", "2"], ["4", "5", "6"], ["9", "10"]]


def read_split(folder, split):
    def read(name, header):
        return np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, -1, header)

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28) / np.float32(255)
    return (images - 0.286) / 0.353, read("labels-idx1", 8).astype(np.int64)


def trained_state(build, images, labels, steps):
    distnn.manual_seed(0)
    model, _ = build(distnn.nn)
    optimizer = distnn.optim.Adam(model.parameters())
    for rows in np.random.default_rng(0).integers(len(images), size=(steps, 128)):
        optimizer.zero_grad()
        distnn.nn.functional.cross_entropy(model(distnn.tensor(images[rows])), distnn.tensor(labels[rows])).backward()
        optimizer.step()
    return {name: value.numpy() for name, value in model.state_dict().items()}


def variants(T, build, state, calibration):
    """The same weights as float32, with batch norms folded in, and quantized both ways."""
    model, groups = build(T.nn)
    model.load_state_dict({name: T.tensor(value) for name, value in state.items()})
    tools = T.ao.quantization
    fused = tools.fuse_modules(model.eval(), groups)
    wrapped = tools.QuantWrapper(fused)
    wrapped.qconfig = tools.get_default_qconfig("x86")
    prepared = tools.prepare(wrapped)
    for batch in np.array_split(calibration, 4):
        prepared(T.tensor(batch))
    found = {"float32": fused, "int8": tools.convert(prepared)}
    return found | {"dynamic": tools.quantize_dynamic(model)} if build is perceptron else found


def saved_bytes(T, model):
    stream = io.BytesIO()
    T.save(model.state_dict(), stream)
    return len(stream.getvalue())


def accuracy(T, model, images, labels):
    guesses = [model(T.tensor(images[i : i + 250])).argmax(1).numpy() for i in range(0, len(images), 250)]
    return 100 * np.mean(np.concatenate(guesses) == labels)


def seconds_a_call(model, batch, seconds):
    times, stop = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        model(batch)
        times.append(time.perf_counter() - start)
    return np.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--steps", type=int, default=500, help="of training, 128 images each")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256], help="the batch sizes to time")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")  # PyTorch's, about its eager quantization
    for T in (distnn, torch):
        T.set_num_threads(options.threads)
    (train_images, train_labels), (images, labels) = (read_split(options.data, split) for split in ("train", "t10k"))

    print(f"{'':28}{'KiB':>7}{'accuracy':>10}" + "".join(f"{f'µs for {size}':>13}" for size in options.batches))
    for build in (perceptron, convnet):
        state = trained_state(build, train_images, train_labels, options.steps)
        for T in (distnn, torch):
            with T.no_grad():
                for name, model in variants(T, build, state, train_images[:512]).items():
                    size, score = saved_bytes(T, model) / 1024, accuracy(T, model, images, labels)
                    times = [seconds_a_call(model, T.tensor(images[:n]), options.seconds) for n in options.batches]
                    label = f"{build.__name__} {T.__name__} {name}"
                    print(f"{label:28}{size:7.0f}{score:9.2f}%" + "".join(f"{1e6 * each:13.1f}" for each in times))


if __name__ == "__main__":
    main()
