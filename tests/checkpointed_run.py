"""A small training run with a Checkpointer. Tests import it, and launch it: checkpointed_run.py FOLDER [TROUBLE]"""

import hashlib
import itertools
import os
import random
import signal
import sys
import time

import numpy as np

import distnn
from distnn import distributed as dist
from distnn import nn, parallel
from distnn.utils.data import DistributedLoader, TensorDataset

STEPS = 12


def network(*extras):
    distnn.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 14), *extras, nn.Tanh(), nn.Linear(14, 7), nn.Tanh(), nn.Linear(7, 3))


def loader_for(group=None):
    """An epoch is four steps, the last of them short."""
    inputs = distnn.arange(27 * 5.0).reshape(27, 5).sin()
    return DistributedLoader(TensorDataset(inputs, inputs[:, :3].square()), 7, shuffle=True, group=group)


class Run:
    def __init__(self, folder, model, loader, make_optimizer=distnn.optim.AdamW, noise=0.0, **options):
        self.model, self.loader, self.noise = model, loader, noise
        kinds = [[x for x in model.parameters() if x.ndim == ndim] for ndim in (1, 2)]
        self.optimizer = make_optimizer([{"params": kinds[0], "weight_decay": 0}, {"params": kinds[1]}], lr=0.02)
        self.scheduler = distnn.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.8)
        self.checkpoints = distnn.Checkpointer(
            folder, model=model, optimizer=self.optimizer, scheduler=self.scheduler, loader=loader, **options
        )
        self.step = self.checkpoints.restore()

    def backward(self, inputs, targets):
        if hasattr(self.model, "step"):
            self.model.step(inputs, targets, nn.functional.mse_loss)
        else:
            nn.functional.mse_loss(self.model(inputs), targets).backward()

    def train(self, until, before_checkpoint=lambda: None):
        batches = itertools.chain.from_iterable(itertools.repeat(self.loader))
        for inputs, targets in itertools.islice(batches, until - self.step):
            self.optimizer.zero_grad()
            self.backward(inputs + self.noise * (random.random() + np.random.randn() + distnn.randn(5)), targets)
            self.optimizer.step()
            self.scheduler.step()
            self.step += 1
            before_checkpoint()
            self.checkpoints.step(self.step)
        return self

    def values(self):
        return np.concatenate([x.numpy().ravel() for x in parallel.full_state_dict(self.model).values()])


def die_at_call(number, name=None):
    """SIGKILL this process at its `number`th call of any built-in function from now, or of the one of this name."""
    calls = itertools.count(1)

    def watch(frame, event, function):
        if event == "c_call" and name in (None, function.__name__) and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def main(folder, trouble=""):
    dist.init_process_group()
    rank, attempt = dist.get_rank(), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    loader = loader_for()
    model = parallel.DistributedDataParallel(network(nn.BatchNorm1d(14), nn.Dropout(0.3)), loader=loader)
    for seed in (random.seed, np.random.seed, distnn.manual_seed):
        seed(rank)
    signals = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))  # the Checkpointer must pass it on
    run = Run(folder, model, loader, noise=0.1, every=2, **{"grace_period": 0.2} if trouble == "stuck" else {})
    print(f"rank {rank} starts from {run.step}")

    def make_trouble():
        if trouble == "kills" and run.step == 4 + 2 * attempt and rank == attempt % 2:
            # While writing a file, just before the commit, while pruning, and anywhere.
            moments = [(1, "fsync"), (3, "write"), (1, "unlink"), (random.Random(0).randrange(1, 5000), None)]
            if attempt < len(moments):
                die_at_call(*moments[attempt])
        elif trouble == "preempted" and run.step == 5 and rank == 0:
            os.kill(os.getppid(), signal.SIGTERM)
            while not signals:
                time.sleep(0.01)
        elif trouble == "one preempted" and run.step == 7 and rank == 1:
            signal.raise_signal(signal.SIGTERM)
        elif trouble == "stuck":
            signal.raise_signal(signal.SIGTERM)
            time.sleep(1000)
        elif trouble == "failure" and run.step == 3 and rank == 1:
            raise ValueError("a bad batch")

    print(f"rank {rank} ends with {hashlib.sha256(run.train(STEPS, make_trouble).values()).hexdigest()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
