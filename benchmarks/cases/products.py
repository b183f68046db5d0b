from cases.maths import forward
from harness import op

CASES = [
    op("matmul", lambda T, a, b: a @ b, *shapes)
    for shapes in [
        ((8, 37), (37, 19)),
        ((300, 450), (450, 77)),
        ((1000, 1000), (1000,)),
        ((1000,), (1000, 1000)),
        ((100_000,), (100_000,)),
        ((4096, 300), (300, 3)),
        ((5, 100_000), (100_000, 7)),
        ((5000, 3, 3), (5000, 3, 3)),
        ((2000, 4, 4), (2000, 4, 1)),
        ((64, 77, 256), (64, 256, 1)),
        ((48, 77, 64), (48, 64, 77)),
        ((37, 64), (32, 64, 50)),
    ]
]
CASES += [forward("a @ b.T", lambda T, a, b: a @ b.T, (rows, 1000), (1000, 1000)) for rows in (1, 2, 4, 8, 16)]
CASES += [
    forward("a @ b", lambda T, a, b: a @ b, (1, 768), (768, 3072)),
    forward("a @ b", lambda T, a, b: a @ b, (4, 768), (768, 3072)),
    forward("a @ b", lambda T, a, b: a @ b, (2048, 2048), (2048, 2048)),
    forward("a.T @ b", lambda T, a, b: a.T @ b, (2048, 1024), (2048, 1024)),
    forward("a.T @ b", lambda T, a, b: a.T @ b, (50_000, 32), (50_000, 48)),
    op("einsum attention", lambda T, q, k: T.einsum("bqhd,bkhd->bhqk", q, k), (8, 77, 4, 32), (8, 77, 4, 32)),
    op("einsum rows", lambda T, a, b: T.einsum("bd,bd->b", a, b), (1000, 77), (1000, 77)),
    op("einsum small", lambda T, a, b: T.einsum("ij,kj->ik", a, b), (8, 37), (19, 37)),
    op("baddbmm", lambda T, c, a, b: c.baddbmm(a, b, alpha=0.1), (77, 77), (16, 77, 64), (16, 64, 77)),
]
