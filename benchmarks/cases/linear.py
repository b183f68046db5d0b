from harness import layer

CASES = [
    layer(f"Linear {outputs}", lambda nn, inputs=shape[-1], outputs=outputs: nn.Linear(inputs, outputs), shape)
    for shape, outputs in [((8, 37), 19), ((1, 1000), 1000), ((96, 300), 450), ((12, 77, 640), 1500)]
]
