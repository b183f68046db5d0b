"""Train a model in parallel and a copy of it serially, and compare them. For `check_` functions; see ranks.py."""

import distnn
from distnn import distributed as dist
from distnn import nn, parallel

OPTIMIZERS = {  # Adam hides a wrong scale, and SGD hides wrong state
    "sgd": lambda parameters: distnn.optim.SGD(parameters, lr=0.1, momentum=0.5),
    "adam": lambda parameters: distnn.optim.Adam(parameters, lr=0.01, eps=1e-4),
}


def train(parameters, backward, batches, optimizer="sgd", max_norm=0.7):
    """Calls `backward(*batch)` for each batch, clips and steps. Returns the gradient norms."""
    parameters = list(parameters)
    stepper, norms = OPTIMIZERS[optimizer](parameters), []
    for batch in batches:
        stepper.zero_grad()
        backward(*batch)
        norms.append(nn.utils.clip_grad_norm_(parameters, max_norm).item())
        stepper.step()
    return norms


def assert_close(ours, serial, what="", tolerance=1e-9):
    ours, serial = (distnn.as_tensor(x, dtype=distnn.float64) for x in (ours, serial))
    assert ours.shape == serial.shape, f"{what}: {ours.shape} against {serial.shape}"
    assert distnn.allclose(ours, serial, tolerance, tolerance), f"{what} is off by {(ours - serial).abs().max()}"


def assert_same_state(model, serial, tolerance=1e-9):
    """Models should be float64, so that only a real difference fails."""
    ours, expected = parallel.full_state_dict(model), serial.state_dict()
    assert list(ours) == list(expected), f"{list(ours)} against {list(expected)}"
    for key, value in expected.items():
        assert_close(ours[key], value, key, tolerance)


def from_all_ranks(value, group=None):
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, value, group)
    return gathered
