"""Whole training steps: forward, loss, backward and update."""

import itertools

from harness import Bench, floats, ints


def training(name, make, make_inputs, classes, labels, optimizer="Adam"):
    def build(T):
        T.manual_seed(0)
        model, inputs, targets = make(T), make_inputs(T), ints(T, classes, *labels)
        stepper = getattr(T.optim, optimizer)(model.parameters(), lr=1e-4)

        def step():
            stepper.zero_grad()
            loss = T.nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            stepper.step()
            return loss

        return step

    return Bench(name, build)


def perceptron(*widths):
    def make(T):
        layers = [layer for pair in itertools.pairwise(widths) for layer in (T.nn.Linear(*pair), T.nn.ReLU())]
        return T.nn.Sequential(*layers[:-1])

    return make


def normed(nn, convolution):
    return [convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(True)]


def classifier(nn, layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def vgg(T):
    nn, layers, channels = T.nn, [], 3
    for width in (48, 96, 192):
        layers += normed(nn, nn.Conv2d(channels, width, 3, padding=1)) + normed(
            nn, nn.Conv2d(width, width, 3, padding=1)
        )
        layers, channels = [*layers, nn.MaxPool2d(2)], width
    return classifier(nn, layers, channels)


def mobile(T):
    nn = T.nn
    layers = normed(nn, nn.Conv2d(3, 24, 3, 2, 1))
    for channels, width, stride in ((24, 48, 1), (48, 96, 2), (96, 96, 1), (96, 200, 2)):
        layers += normed(nn, nn.Conv2d(channels, channels, 3, stride, 1, groups=channels))
        layers += normed(nn, nn.Conv2d(channels, width, 1))
    return classifier(nn, layers, 200)


def segmenter(T):
    nn = T.nn
    down = [nn.Conv2d(3, 40, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(40, 80, 4, 2, 1), nn.GroupNorm(8, 80), nn.SiLU()]
    return nn.Sequential(*down, nn.ConvTranspose2d(80, 40, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(40, 5, 4, 2, 1))


def recurrent(kind):
    def make(T):
        class Tagger(T.nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = T.nn.Embedding(5000, 200), T.nn.Linear(300, 50)
                self.layers = getattr(T.nn, kind)(200, 300, 2, batch_first=True)

            def forward(self, tokens):
                return self.head(self.layers(self.embed(tokens))[0]).flatten(0, 1)

        return Tagger()

    return make


def transformer(T):
    nn = T.nn
    layers = [nn.TransformerEncoderLayer(320, 5, 1280, 0, "gelu", batch_first=True, norm_first=True) for _ in range(3)]
    return nn.Sequential(nn.Embedding(1000, 320), *layers, nn.Flatten(0, 1), nn.Linear(320, 1000))


def handwritten_attention(T):
    class Attention(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = T.nn.Linear(144, 3 * 144), T.nn.Linear(144, 144)

        def forward(self, x):
            centred = x - x.mean(-1, keepdim=True)
            standard = centred * (centred.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()
            q, k, v = (part.view(len(x), -1, 4, 36).transpose(1, 2) for part in self.qkv(standard).chunk(3, -1))
            scores = (q @ k.transpose(-1, -2) / 6).masked_fill(T.ones(150, 150).tril() == 0, -float("inf"))
            return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape))

    return T.nn.Sequential(Attention(), Attention(), T.nn.Flatten(0, 1))


CASES = [
    training("small MLP", perceptron(30, 100, 100, 5), lambda T: floats(T, 16, 30), 5, [16], "SGD"),
    training("MLP", perceptron(600, 700, 350, 20), lambda T: floats(T, 200, 600), 20, [200]),
    training("VGG", vgg, lambda T: floats(T, 24, 3, 40, 40), 10, [24], "SGD"),
    training("MobileNet", mobile, lambda T: floats(T, 24, 3, 72, 72), 10, [24]),
    training("segmenter", segmenter, lambda T: floats(T, 12, 3, 56, 56), 5, [12, 56, 56]),
    training("LSTM", recurrent("LSTM"), lambda T: ints(T, 5000, 20, 35), 50, [20 * 35]),
    training("GRU", recurrent("GRU"), lambda T: ints(T, 5000, 20, 35), 50, [20 * 35]),
    training("transformer", transformer, lambda T: ints(T, 1000, 10, 77), 1000, [10 * 77], "AdamW"),
    training("handwritten attention", handwritten_attention, lambda T: floats(T, 8, 150, 144), 144, [8 * 150]),
]
