from oracle import HALVES, Case, Error, N, exactly, floats

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}
FEATURES, HIDDEN = 4, 5
SIZES = [3, 3, 2, 1, 1]


def small(*shape, **options):
    return floats(*shape, low=-0.7, high=0.7, **options)


def weights(name, features=FEATURES, width=HIDDEN, biased=True):
    rows = GATES[name] * HIDDEN
    specs = [small(rows, features), small(rows, width), *[small(rows)] * (2 * biased)]
    return specs + [small(width, HIDDEN)] * (width != HIDDEN)


def states(name, *leading, width=HIDDEN):
    return [small(*leading, width), *[small(*leading, HIDDEN)] * (name == "lstm")]


def function_of(T, name):
    return getattr(T if T.__name__ == "torch" else T.nn.functional, name)


def split_state(name, tensors):
    return (tensors[:2], tensors[2:]) if name == "lstm" else (tensors[0], tensors[1:])


def stack(name, layers=1, both=False, biased=True, batch_first=False, sizes=None):
    def run(T, input, *tensors):
        arguments = (*split_state(name, tensors), biased, layers, 0.0, True, both)
        if sizes is None:
            return function_of(T, name)(input, *arguments, batch_first)
        if T.__name__ == "torch":
            return function_of(T, name)(input, T.tensor(sizes), *arguments)
        return function_of(T, name)(input, *arguments, batch_sizes=T.tensor(sizes))

    return run


def cell(name):
    def run(T, input, *tensors):
        state, rest = split_state(name, tensors)
        return function_of(T, f"{name}_cell")(input, state, *rest)

    return run


def utility(name, *args, **kwargs):
    return lambda T, *tensors: getattr(T.nn.utils.rnn, name)(*tensors, *args, **kwargs)


def of_list(name, *args, **kwargs):
    return lambda T, *tensors: utility(name, *args, **kwargs)(T, list(tensors))


def repadded(T, padded, **options):
    packed = T.nn.utils.rnn.pack_padded_sequence(padded, [2, 4, 1], enforce_sorted=False)
    return T.nn.utils.rnn.pad_packed_sequence(packed, **options)


SEQUENCE, PADDED, RAGGED = floats(4, N, FEATURES), floats(5, 3, 2), [floats(2, 3), floats(4, 3), floats(2, 3)]
CASES = []
for name in GATES:
    two_both_ways = 2 * weights(name) + 2 * weights(name, 2 * HIDDEN)
    CASES += [
        Case(name, stack(name), SEQUENCE, *states(name, 1, N), *weights(name)),
        Case(f"{name} one step", stack(name), floats(1, 3, FEATURES), *states(name, 1, 3), *weights(name)),
        Case(
            f"{name} batch first without biases",
            stack(name, biased=False, batch_first=True),
            floats(3, 4, FEATURES),
            *states(name, 1, 3),
            *weights(name, biased=False),
        ),
        Case(
            f"{name} packed both ways",
            stack(name, 2, both=True, sizes=SIZES),
            floats(sum(SIZES), FEATURES),
            *states(name, 4, 3),
            *two_both_ways,
        ),
        Case(f"{name} cell", cell(name), floats(N, FEATURES), *states(name, N), *weights(name), dtypes=HALVES),
    ]
CASES += [
    Case(
        "lstm projected",
        stack("lstm", both=True, sizes=SIZES),
        floats(sum(SIZES), FEATURES),
        *states("lstm", 2, 3, width=3),
        *2 * weights("lstm", width=3),
    ),
    Case(
        "lstm projected one step",
        stack("lstm"),
        floats(1, 2, FEATURES),
        *states("lstm", 1, 2, width=3),
        *weights("lstm", width=3),
    ),
    Case("lstm saturated", cell("lstm"), exactly([[5e3, -4e3, 0, 0]]), *states("lstm", 1), *weights("lstm")),
    Case("gru with one tensor twice", lambda T, x, w: cell("gru")(T, x, x, w, w), floats(2, HIDDEN), small(15, HIDDEN)),
    Case("pad_sequence", of_list("pad_sequence"), *RAGGED, dtypes=("int64", "bool")),
    Case("pad_sequence left", of_list("pad_sequence", True, -1.0, "left"), *RAGGED, floats(0, 3), dtypes=("int64",)),
    Case("pack_sequence", of_list("pack_sequence", enforce_sorted=False), *RAGGED, dtypes=("int64",)),
    Case("pack sorted", utility("pack_padded_sequence", [4, 4, 1]), PADDED),
    Case("pack batch first", utility("pack_padded_sequence", [1, 3, 2, 3, 1], True, False), PADDED),
    Case("pad packed", repadded, PADDED, dtypes=("int64",)),
    Case("pad packed longer", lambda T, x: repadded(T, x, batch_first=True, padding_value=7, total_length=6), PADDED),
    Case("unpad", lambda T, x: utility("unpad_sequence", T.tensor([2, 5, 0]))(T, x * 1), PADDED),
    Case("unpack", lambda T, *x: utility("unpack_sequence")(T, of_list("pack_sequence", False)(T, *x)), *RAGGED),
    Error("no steps", stack("gru"), floats(0, 3, FEATURES), *states("gru", 1, 3), *weights("gru"), says="length"),
    Error("cell input", cell("gru"), floats(3, 7), *states("gru", 3), *weights("gru"), says=r"7 features.*\[15, 4\]"),
    Error("cell batch", cell("lstm"), floats(3, 4), *states("lstm", 2), *weights("lstm"), says=r"\[3, .*\[2, 5\]"),
    Error("cell dtype", cell("gru"), floats(3, 4, dtype="float64"), *states("gru", 3), *weights("gru"), says="float64"),
    Error("pack unsorted", utility("pack_padded_sequence", [1, 4, 2]), PADDED, says="enforce_sorted"),
    Error("pack empty sequence", utility("pack_padded_sequence", [4, 2, 0]), PADDED, says=r"\[4, 2, 0\]"),
    Error("pack count", utility("pack_padded_sequence", [4, 2]), PADDED, says="2 and 3"),
    Error("total_length", lambda T, x: repadded(T, x, total_length=3), PADDED, says="total_length=3"),
    Error("padding side", of_list("pad_sequence", padding_side="both"), *RAGGED, says="both"),
]
