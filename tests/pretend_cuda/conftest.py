import pytest
import torch

from tests.pretend_cuda.pretending import two_gpus


@pytest.fixture
def cuda():
    if torch.cuda.is_available():
        pytest.skip("there is a real device; `make test-gpu` uses it")
    with two_gpus() as machine:
        yield machine
