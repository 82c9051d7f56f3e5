"""Trains with TRL's Triton kernels run by Triton's interpreter, and without them. Prints both sets of figures."""

import json
import sys
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from trl.kernels import chunked_logprob

from tests.editflow import builders
from tests.pretend_cuda.placement import figures
from tests.pretend_cuda.rollouts import trained

# The interpreter has no libdevice, which is NVIDIA's maths library.
LIBDEVICE = SimpleNamespace(expm1=lambda x: tl.exp(x) - 1, log1p=lambda x: tl.log(1 + x))


def splat(builder, shape, scalar, original=InterpreterBuilder.create_splat):
    """The interpreter labels a comparison of two floats as a float, and would spread it over a block as one."""
    return original(builder, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


RUNS = {"editflow": lambda folder: builders.trainer_for(builders.flow_model(), folder, max_steps=1, logging_steps=1)}


def run_all(folder):
    return {name: figures(trained(build(folder))) for name, build in RUNS.items()}


def main(folder):
    plain, launches, launch = run_all(folder), Counter(), InterpretedFunction.run

    def counted(kernel, *args, **kwargs):
        launches[f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"] += 1
        return launch(kernel, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(InterpretedFunction, "run", counted))
        stack.enter_context(mock.patch.object(InterpreterBuilder, "create_splat", splat))
        stack.enter_context(mock.patch.multiple(chunked_logprob, _use_triton=lambda device: True, libdevice=LIBDEVICE))
        interpreted = run_all(folder)
    with open(f"{folder}/figures.json", "w") as file:
        json.dump({"plain": plain, "interpreted": interpreted, "launches": launches}, file)


if __name__ == "__main__":
    main(sys.argv[1])
