"""The one LLVM module of an object file, and what it compiles to."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qrt.bundle.target import ARCHITECTURES, Target
from qrt.compiler import elf, llvm
from qrt.compiler.ir.builder import Builder
from qrt.compiler.standalone.kernel import DirectKernel
from qrt.compiler.standalone.listing import Listing

CONSTANTS = "@constants"

_ESCAPES = np.array([f"\\{byte:02X}" for byte in range(256)], "S3")  # of a byte in an IR string


class Generated(NamedTuple):
    content: bytes
    loaded_bytes: int  # what a program that links it grows by
    listing: Listing


class Module:
    def __init__(self, target: Target) -> None:
        self._target, self.architecture = target, ARCHITECTURES[target.architecture]
        self._functions: dict[str, str] = {}  # the body for each header
        self._declarations: set[str] = set()
        self._kernels: dict[tuple[str, str], str] = {}  # the name for its parameters and body
        self._globals: set[str] = set()

    def add_kernel(self, kind: str, kernel: DirectKernel) -> str:
        """Its name. Kernels that come out equal stand once."""
        body = kernel.finish()
        name = self._kernels.setdefault((kernel.parameters, body), f"{kind}.{len(self._kernels)}")
        self._add(f"internal void @{name}({kernel.parameters})", body, kernel)
        return name

    def add_global(self, result: str, name: str, parameters: str, body: str, code: Builder) -> None:
        self._globals.add(name)
        self._add(f"{result} @{name}({parameters})", body, code)

    def _add(self, header: str, body: str, code: Builder) -> None:
        self._functions[header] = body
        self._declarations.update(code.declarations.values())

    def generate(self, constants: bytes, alignment: int) -> Generated:
        """LLVM gives an object file or its assembly, so it compiles the module twice."""
        machine = self._target.architecture, self._target.features

        def text(values: str) -> str:
            # As LLVM may not look at these values, the assembly has the same code without them.
            kind = f"internal externally_initialized constant [{len(constants)} x i8]"
            declarations = [
                *self._declarations,
                f"{CONSTANTS} = {kind} {values}, align {alignment}",
            ]
            attributes = llvm.standalone_attributes(self._target.architecture)
            return llvm.module_text(self._functions, declarations, attributes)

        listing = Listing(llvm.assembly(text("zeroinitializer"), *machine), self.architecture)
        listing.require_freestanding(self._globals)
        content = llvm.object_file(text(_string(constants)), *machine)
        loaded = len(content) if self.architecture.is_wasm else elf.allocated_bytes(content)
        return Generated(content, loaded, listing)


def _string(content: bytes) -> str:
    return f'c"{_ESCAPES[np.frombuffer(content, np.uint8)].tobytes().decode()}"'
