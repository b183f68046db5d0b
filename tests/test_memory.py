"""A long run holds on to nothing, even where no garbage collector would break a reference cycle."""

import gc
import sys
import weakref
from pathlib import Path

import distnn
from distnn import nn


class EveryKindOfLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(8)
        )
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.recurrent = nn.LSTM(16, 16, batch_first=True)

    def forward(self, images):
        tokens = self.features(images).flatten(2).transpose(1, 2)
        tokens[:, 0] *= 2
        return self.recurrent(self.attention(tokens))[0][:, -1]


def resident_pages():
    return int(Path("/proc/self/statm").read_text().split()[1])


def test_memory_is_flat_over_a_thousand_steps_without_the_collector():
    model = EveryKindOfLayer()
    optimizer = distnn.optim.Adam(model.parameters())

    def train(steps):
        for step in range(steps):
            batch = 4 + step % 3  # the convolution's results are large enough to come from the arena
            loss = nn.functional.cross_entropy(model(distnn.randn(batch, 3, 16, 16)), distnn.arange(batch))
            optimizer.zero_grad()
            if step % 10:  # a graph that never runs backward must go too
                loss.backward()
            optimizer.step()
        return weakref.ref(loss.grad_fn)

    train(30)
    gc.collect()
    gc.disable()
    try:
        objects, pages = sys.getallocatedblocks(), resident_pages()
        assert train(1000)() is None
        assert resident_pages() - pages < 800  # a page a step would show
        assert gc.collect() == 0  # this also empties Python's free lists, which would count as growth
        assert sys.getallocatedblocks() - objects < 500
    finally:
        gc.enable()
