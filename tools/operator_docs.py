"""Write docs/operators.md from the registry and the JIT's rules: python -m tools.operator_docs"""

from __future__ import annotations

import functools
from pathlib import Path

from qrt.backend_cpu.custom import user_operators
from qrt.backend_cpu.registry import ANY, INTERNAL, NUMBERS, Registration, Trait, registrations
from qrt.format.schema import CIRCLE
from tests.kit.examples import examples
from tests.kit.planning import is_native

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
COLUMNS = ("float32", "uint8", "int8", "int16", "int32", "int64", "bool", "complex64")
NATIVE, NUMPY = "●", "○"
RECIPES = {"int8": Trait.INT8, "int16": Trait.INT16, "weights": Trait.DYNAMIC_RANGE}

INTRODUCTION = f"""\
# Operators

<!-- Generated. To bring it up to date, run `python -m tools.operator_docs`. -->

A row gives the types that an operator accepts for its first input, or for the input that the row
names, counting from 0. The types of weights and outputs are checked when the model is planned.
`qrt inspect MODEL` lists the operators of a model that have no kernel, and
`qrt.register_operator` adds one that you write in Python.

| Mark | Meaning |
| :-: | --- |
| {NATIVE} | Runs as native code, or is computed once while the model is planned |
| {NUMPY} | Runs in NumPy, as does arithmetic on the types under "Other types" that have no mark |

The marks come from planning a small model of each operator and type, with constant sizes, axes and
weights. Unusual cases of a native operator run in NumPy, with the same results: an FFT whose length
is no power of two, for example. `qrt inspect MODEL --plan` shows the steps of your own model.

"Quantizes" has the activations that [`qrt quantize`](quantizing.md) can give an operator, and
"weights" if dynamic range applies to it. A few others, such as SQUARE, are rewritten as these.
"""


def mark(name: str, type: str) -> str:
    if not registrations()[name].accepts(type):
        return ""
    return NATIVE if is_native(examples(type)[name]()) else NUMPY


def row(name: str, registration: Registration) -> list[str]:
    typed = f" (input {registration.data_input})" if registration.data_input else ""
    marks = [mark(name, column) for column in COLUMNS]
    others = ANY if registration.types == ANY else sorted(set(registration.types) - set(COLUMNS))
    if not any(marks) and set(others) <= set(NUMBERS) and is_native(examples(others[0])[name]()):
        others = [f"{other} {NATIVE}" for other in others]
    recipes = [recipe for recipe, trait in RECIPES.items() if trait in registration.traits]
    return [f"`{name}`{typed}", *marks, ", ".join(others), ", ".join(recipes)]


def table(names: set[str]) -> str:
    rows = [
        ["Operator", *COLUMNS, "Other types", "Quantizes"],
        ["---", *[":-:"] * len(COLUMNS), "---", "---"],
        *(row(name, registrations()[name]) for name in sorted(names, key=str.lower)),
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


@functools.cache
def page() -> str:
    names = {name for name in registrations() if not name.startswith(INTERNAL)} - user_operators
    builtins = set(CIRCLE.operators.values())
    sections = {"Builtin operators": names & builtins, "Custom operators": names - builtins}
    return INTRODUCTION + "".join(f"\n## {title}\n\n{table(of)}" for title, of in sections.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
