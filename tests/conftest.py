import hypothesis
import pytest
import torch

import distnn

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    distnn.manual_seed(0)
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """`threads(n)` sets the number of threads for one test."""
    before = distnn.get_num_threads()
    yield distnn.set_num_threads
    distnn.set_num_threads(before)
