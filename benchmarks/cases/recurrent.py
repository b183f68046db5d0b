from harness import Bench, floats, forward_and_backward, layer


def stack(name, hidden, shape, **options):
    label = " ".join([name, str(hidden), *(f"{key}={value}" for key, value in options.items())])
    return layer(label, lambda nn: getattr(nn, name)(shape[-1], hidden, **options), shape)


def unrolled(name, hidden, steps, batch, features):
    def build(T):
        T.manual_seed(0)
        cell, inputs = getattr(T.nn, name)(features, hidden), floats(T, steps, batch, features).unbind()

        def run():
            state = None
            for input in inputs:
                state = cell(input, state)
            return state

        return forward_and_backward(T, run, parameters=list(cell.parameters()))

    return Bench(f"{name} {hidden} {steps}x{batch}x{features}", build)


def inference(name, hidden, *shape):
    def build(T):
        T.manual_seed(0)
        module, input = getattr(T.nn, name)(shape[-1], hidden), floats(T, *shape)
        return T.no_grad()(lambda: module(input))

    return Bench(f"{name} {hidden} no_grad {'x'.join(map(str, shape))}", build)


def packed(T):
    T.manual_seed(0)
    module, rnn = T.nn.LSTM(100, 150, bidirectional=True, batch_first=True), T.nn.utils.rnn
    lengths = [5 + 17 * index % 36 for index in range(24)]

    def run(padded):
        return rnn.pad_packed_sequence(module(rnn.pack_padded_sequence(padded, lengths, True, False))[0], True)

    input = floats(T, 24, 40, 100, requires_grad=True)
    return forward_and_backward(T, run, input, parameters=list(module.parameters()))


CASES = [
    stack("LSTM", 256, (48, 32, 256)),
    stack("LSTM", 650, (20, 20, 650)),
    stack("LSTM", 37, (5, 77, 3), batch_first=True, num_layers=2),
    stack("LSTM", 64, (64, 50, 10), batch_first=True),
    stack("LSTM", 200, (77, 1, 50)),
    stack("LSTM", 512, (30, 2, 80)),
    stack("LSTM", 128, (1, 16, 128)),
    stack("LSTM", 8, (4, 2, 3)),
    stack("LSTM", 300, (25, 16, 80), proj_size=100),
    stack("GRU", 192, (40, 24, 128), bidirectional=True),
    stack("GRU", 128, (77, 1, 37)),
    stack("GRU", 256, (1, 1, 256)),
    stack("RNN", 128, (28, 100, 28)),
    stack("RNN", 32, (100, 1, 1), nonlinearity="relu"),
    inference("LSTM", 256, 100, 1, 64),
    inference("LSTM", 256, 1, 1, 64),
    inference("LSTM", 128, 50, 64, 128),
    unrolled("LSTMCell", 51, 20, 3, 1),
    unrolled("LSTMCell", 256, 10, 32, 128),
    unrolled("GRUCell", 200, 10, 16, 37),
    unrolled("RNNCell", 128, 10, 1, 57),
    Bench("LSTM 150 packed 24x40x100", packed),
]
