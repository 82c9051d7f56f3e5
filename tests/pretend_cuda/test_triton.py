"""Our calls to TRL's Triton kernels, which on a CPU would otherwise run only in their torch form."""

import json
from importlib.util import find_spec

import pytest

from tests.launch import run_script


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton, which is built for Linux only")
def test_interpreted_kernels_give_the_same_losses_and_gradient_norms(tmp_path):
    # Triton reads the variable as it is imported, so this needs a process of its own.
    run_script("tests/pretend_cuda/interpreted.py", tmp_path, env={"TRITON_INTERPRET": "1"})
    results = json.loads((tmp_path / "figures.json").read_bytes())
    for name, expected in results["plain"].items():
        assert results["interpreted"][name] == pytest.approx(expected, rel=1e-4, abs=1e-5), name
    assert results["launches"].keys() >= {
        "chunked_logprob._forward_kernel",
        "chunked_logprob._backward_kernel",
    }
