"""The emulated side: for each MODEL, it marks two runs of qrt, and then two of its rival.

python guest.py {litert,numpy} MODEL...
"""

import contextlib
import os
import sys

import numpy as np

from qrt.interpreter import Interpreter

BEGIN, END = 0x71727401, 0x71727402  # as in sampler.c


def mark(number: int) -> None:
    with contextlib.suppress(OSError):  # No file has that number.
        os.close(number)


def feed(runtime) -> None:
    """Integers are 0 or 1, which is valid for indices and masks too."""
    generator = np.random.default_rng(0)
    for detail in runtime.get_input_details():
        values = generator.uniform(-1, 2, detail["shape"]).astype(detail["dtype"])
        runtime.set_tensor(detail["index"], values)


def rival(name: str, path: str):
    if name == "numpy":
        return Interpreter(path, numerics="litert", jit=False)
    from ai_edge_litert.interpreter import Interpreter as LiteRT  # It has no 32-bit wheel.

    return LiteRT(path, num_threads=1)


for path in sys.argv[2:]:
    for runtime in Interpreter(path, num_threads=1, numerics="litert"), rival(sys.argv[1], path):
        runtime.allocate_tensors()
        feed(runtime)
        runtime.invoke()  # to warm up
        for _ in range(2):
            feed(runtime)
            mark(BEGIN)
            runtime.invoke()
            mark(END)
