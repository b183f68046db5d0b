"""Time distnn beside PyTorch in one run, check that they agree, and print the ratios, worst first.

python benchmarks/run.py                        every file in cases/
python benchmarks/run.py products -k matmul --threads 1
"""

import argparse
import importlib
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

import distnn
from harness import first_tensor

ROUNDS = 3
SETTLE_SECONDS = 0.02  # each side's idle threads spin for a while, which would slow the other


def seconds(run, budget):
    time.sleep(SETTLE_SECONDS)
    times, deadline = [], time.perf_counter() + budget
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def agree(ours, theirs):
    """Loose enough for a ReLU or a maximum that rounding tips the other way."""
    ours, theirs = (first_tensor(result).detach().double().numpy() for result in (ours, theirs))
    return ours.shape == theirs.shape and np.linalg.norm(ours - theirs) <= 0.02 * np.linalg.norm(theirs) + 1e-5


def main():
    families = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", help=", ".join(families))
    parser.add_argument("-k", default="", help="only cases whose name holds this text")
    parser.add_argument("--threads", type=int, default=distnn.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.03, help="for each side, in each of three rounds")
    options = parser.parse_args()
    rows = []
    for T in (distnn, torch):
        T.set_num_threads(options.threads)
    for family in options.families or families:
        for case in importlib.import_module(f"cases.{family}").CASES:
            if options.k in case.name:
                runs = [case.build(T) for T in (distnn, torch)]
                results = [run() for run in runs]
                wrong = case.compared and not agree(*results)
                rounds = [[seconds(run, options.seconds) for run in runs] for _ in range(ROUNDS)]
                ours, theirs = map(min, zip(*rounds))
                rows.append((theirs / ours, ours, theirs, family, case.name, wrong))
    print(f"{'ratio':>6} {'distnn us':>11} {'PyTorch us':>11}")
    for ratio, ours, theirs, family, name, wrong in sorted(rows):
        print(f"{ratio:6.2f} {ours * 1e6:11.1f} {theirs * 1e6:11.1f}  {family}: {name}{'  DIFFERS' * wrong}")
    for family in dict.fromkeys(row[3] for row in rows):
        ratios = [row[0] for row in rows if row[3] == family]
        mean = statistics.geometric_mean(ratios)
        print(f"{family}: {len(ratios)} cases, geometric mean x{mean:.2f}, worst x{min(ratios):.2f}")
    sys.exit(any(row[-1] for row in rows))


if __name__ == "__main__":
    main()
