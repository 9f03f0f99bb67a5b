"""The C header of an exported model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from qrt.bundle.image import OVER_CAPACITY, WRONG_GUESS, FaultRecord
from qrt.compiler.memory.views import View
from qrt.compiler.standalone import ObjectFile
from qrt.errors import UnsupportedError
from qrt.graph import Tensor
from qrt.graph.extents import capacities
from qrt.io.c_text import C_TYPES, comment, quantization_macros

_GUARDS = {
    OVER_CAPACITY: "a size is over its capacity: export with a larger --capacity-scale",
    WRONG_GUESS: "a size is one that this code was not made for, such as zero",
}

# The object links under any float ABI, but a program without one leaves the FPU off.
_REQUIRE_FPU = """\
#if defined __GNUC__ && defined __arm__ && !defined __ARM_FP && !defined __ARM_FEATURE_MVE
#error "This model uses the FPU: build with -mfloat-abi=hard or softfp, or export for a target with none"
#endif
"""  # noqa: E501


def header(
    name: str, about: str, code: ObjectFile, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> str:
    macro = name.upper()
    lines = [
        comment(about),
        f"#ifndef QRT_{macro}_H\n#define QRT_{macro}_H\n",
        "#include <stdint.h>\n",
        *([_REQUIRE_FPU] if code.needs_cortex_m_fpu else []),
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
        "/* The arena is all the memory that a run writes, but for the stack. */",
        f"#define {macro}_ARENA_BYTES {code.arena_bytes}",
        f"#define {macro}_ARENA_ALIGNMENT {code.arena_alignment}",
        f"#define {macro}_STACK_BYTES {code.stack_bytes}",
        f"#define {macro}_INPUTS {len(inputs)}",
        f"#define {macro}_OUTPUTS {len(outputs)}\n",
        "/* Call it before the first run, and to reset the model's state. */",
        f"void {name}_init(void *arena);\n",
        "/* Write every input before each run: a run may overwrite them.",
        "   Read the outputs before that, since they may share the inputs' bytes. */",
        *_faults(code.faults),
        f"int {name}_run(void *arena);",
    ]
    for at, (tensor, view) in enumerate(zip(inputs, code.inputs)):
        lines += _tensor(f"{name}_input_{at}", tensor, view, "")
    for at, (tensor, view) in enumerate(zip(outputs, code.outputs)):
        lines += _tensor(f"{name}_output_{at}", tensor, view, "const ")
    return "\n".join([*lines, "\n#ifdef __cplusplus\n}\n#endif\n\n#endif\n"])


def fault_text(fault: FaultRecord) -> str:
    return _GUARDS.get(fault.kind) or f"{fault.subject}: {fault.problem.format('N', 'M')}"


def _faults(faults: Sequence[FaultRecord]) -> Iterator[str]:
    if not faults:
        yield "/* It returns 0: this model has no faults. */"
        return
    yield "/* It returns 0, or one of these faults, after which the state needs a reset: */"
    for number, fault in enumerate(faults, 1):
        yield comment(f"{number}: {fault_text(fault)}")


def _c_type(tensor: Tensor) -> str:
    """As in the Executor's arrays, an int4 takes a whole byte."""
    name = "float32" if tensor.type == "complex64" else tensor.dtype.name
    if name not in C_TYPES:
        raise UnsupportedError(f"C has no type for {tensor.name!r}, which is {tensor}")
    return C_TYPES[name]


def _tensor(function: str, tensor: Tensor, view: View, qualifier: str) -> Iterator[str]:
    macro, shape = function.upper(), [int(size) for size in capacities(view.shape)]
    yield ""
    yield comment(f"{tensor.name}: {tensor.type}{shape}")
    if tensor.type == "complex64":
        yield "/* Each value is two floats: its real part, then its imaginary part. */"
    yield f"{qualifier}{_c_type(tensor)} *{function}(void *arena);"
    if view.is_live:
        yield "/* A run settles its shape. The macros give its capacity, which sets its strides. */"
        yield f"void {function}_shape(const void *arena, int32_t shape[{len(shape)}]);"
    yield f"#define {macro}_BYTES {math.prod(shape) * tensor.dtype.itemsize}"
    yield f"#define {macro}_SIZE {math.prod(shape)}"
    yield f"#define {macro}_RANK {len(shape)}"
    if shape:  # C has no empty initializer.
        yield f"#define {macro}_SHAPE {{{', '.join(map(str, shape))}}}"
    yield from quantization_macros(macro, tensor)
