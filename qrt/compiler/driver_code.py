"""The native loop that walks a table of steps, and the loop of the threads that help it.

A shared step has a part for each thread, which is the same stretch of every step, so that a core
keeps its rows. The running thread posts the step's row to the workers' mailboxes. Each thread
claims the chunks of its own part one by one, and then those that are left of the others. So a
worker that is slow, is asleep or has lost its core holds up the run by a chunk at most.
"""

from __future__ import annotations

from typing import NamedTuple

from qrt.bundle import table
from qrt.bundle.table import BOARD_CONTEXT, BOARD_LINE, BOARD_YIELD, CONTEXT_FIELDS, ROW, ROW_FIELDS
from qrt.bundle.target import ARCHITECTURES
from qrt.compiler import llvm
from qrt.compiler.builtin_code import builtin_functions
from qrt.compiler.ir.builder import Builder
from qrt.compiler.ir.expansions import expansions_for
from qrt.compiler.ir.values import BOOL, I64, Index, Pointer, Value, type_name
from qrt.compiler.targets import INSTRUCTION_SETS, Isa

# A mailbox has the step's row and its run's context, and counts the claimed chunks of its part.
_ROW, _CONTEXT, _CLAIMED = range(3)
_TAKEN = 1  # set in a posted address while its worker is at it
_SPINS_PER_YIELD = 1024  # some tens of microseconds
_YIELDS_BEFORE_PARKING = 8


class _Platform(NamedTuple):
    isa: Isa  # for its hint in a spin-wait loop, which every processor of the architecture has
    other_conventions: tuple[str, ...] = ()
    padding_arguments: int = 0  # in a call to the system's function that yields the core


# Windows lets a callee use four words above its return address. After the six arguments that go in
# registers, four more reserve those, so one call suits both conventions.
_PLATFORMS = {
    "x86_64": _Platform(INSTRUCTION_SETS["avx2"], ("win64cc",), padding_arguments=10),
    "aarch64": _Platform(INSTRUCTION_SETS["neon"]),
    "armv7": _Platform(INSTRUCTION_SETS["armv7"]),
}


class _Function(Builder):
    """Addresses are integers here. Of the tables' int64, 32-bit code takes the low half."""

    def __init__(self, architecture: str) -> None:
        super().__init__(ARCHITECTURES[architecture], expansions_for(ARCHITECTURES[architecture]))
        self.platform = _PLATFORMS[architecture]

    def word(self, number: Index) -> Value:
        """As wide as an address."""
        if isinstance(number, Value):
            return number.astype(self.index_type)
        return self.constant(number, self.index_type)

    def parameter(self, name: str) -> Value:
        return self.word(Value(self, f"%{name}", I64))

    def at(self, address: Value) -> Pointer:
        return Pointer(self, self.name(f"inttoptr {address} to ptr"), I64)

    def of_row(self, row: Value, name: str) -> Value:
        field = (self.at(row) + ROW_FIELDS.index(name)).load()
        return field if name == "cycles" else self.word(field)

    def of_context(self, context: Value, name: str) -> Value:
        field = (self.at(context) + CONTEXT_FIELDS.index(name)).load()
        return field if name == "cycles" else self.word(field)

    def peek(self, word: Pointer) -> Value:
        load = f"load atomic {type_name(self.index_type)}, {word} acquire, align 8"
        return self.value(load, self.index_type)

    def post(self, word: Pointer, value: Index) -> None:
        self.line(f"store atomic {self.word(value)}, {word} release, align 8")

    def exchange(self, word: Pointer, expected: Index, value: Index) -> Value:
        old, new = self.word(expected), self.word(value)
        pair = self.name(f"cmpxchg {word}, {old}, {new} acq_rel acquire")
        return self.value(f"extractvalue {{{old.type}, i1}} {pair}, 1", BOOL)

    def count(self, word: Pointer) -> Value:
        """Add one to it, and give what it was."""
        return self.value(f"atomicrmw add {word}, {self.word(1)} monotonic", self.index_type)

    def arguments(self, context: Value, row: Value) -> Pointer:
        return self.at(self.of_context(context, "arguments")) + self.of_row(row, "arguments")

    def call_kernel(
        self, context: Value, row: Value, thread: Index = 0, chunk: Index = 0, chunks: Index = 1
    ) -> None:
        first, last = self.of_row(row, "begin"), self.of_row(row, "end")
        if isinstance(chunks, Value):
            first, last = [first + (last - first) * at / chunks for at in (chunk, chunk + 1)]
        pitch = self.of_context(context, "scratch_pitch")
        scratch = self.at(self.of_context(context, "scratch") + pitch * thread)
        kernel = self.at(self.of_context(context, "code") + self.of_row(row, "kernel"))
        tables = f"{self.arguments(context, row)}, {self.at(self.of_context(context, 'addresses'))}"
        share = f"{first.astype(I64)}, {last.astype(I64)}"
        self.line(f"call void {kernel.base}({tables}, {share}, {scratch})")

    def spin(self, board: Pointer, count: Value) -> None:
        """Wait a moment. Now and then, offer the core to whoever else wants it."""
        self.platform.isa.pause(self)
        with self.when((count & _SPINS_PER_YIELD - 1).equals(_SPINS_PER_YIELD - 1)):
            yield_core = self.at((board + BOARD_YIELD).load())
            padding = ", ".join(["i64 0"] * self.platform.padding_arguments)
            self.line(f"call i32 {yield_core.base}({padding})")


def _run(k: _Function) -> Value:
    """From the row numbered `first`, until a row that is Python's, a fault, or time for Ctrl-C."""
    context = k.parameter("context")
    board, rows = k.at(k.of_context(context, "board")), k.of_context(context, "rows")
    status = k.at(k.of_context(context, "status"))
    has_workers = [k.constant(False, BOOL)]
    with k.when(k.of_context(context, "threads") > 1, has_workers):
        has_workers[0] = k.exchange(board + BOARD_CONTEXT, 0, context)

    position = [k.parameter("first"), k.of_context(context, "cycles")]
    with k.repeat(position) as again:
        number, cycles_left = position
        row = rows + number * ROW.itemsize
        action, following = k.of_row(row, "action"), [number + 1]
        with k.when(action.equals(table.CALL)):
            is_shared = has_workers[0] & (k.of_row(row, "parts") > 1)
            with k.when(is_shared):
                _share(k, context, board, row)
            with k.when(~is_shared):
                k.call_kernel(context, row)
        with k.when(action.differs(table.CALL), following):
            following[0] = _after_jump(k, context, row, number)
        position[:] = following[0], cycles_left - k.of_row(row, "cycles")
        is_native = k.of_row(rows + position[0] * ROW.itemsize, "action").differs(table.LEAVE)
        again(is_native & (position[1] > 0) & status.load().equals(0))

    with k.when(has_workers[0]):
        k.post(board + BOARD_CONTEXT, 0)
    rows_left = k.of_context(context, "last_row") - position[0]
    return status.load().equals(0).select(rows_left, table.FAULTED).astype(I64)


def _after_jump(k: _Function, context: Value, row: Value, number: Value) -> Value:
    following = [k.of_row(row, "target")]
    with k.when(k.of_row(row, "action").equals(table.JUMP_UNLESS), following):
        addresses = k.at(k.of_context(context, "addresses"))
        buffer = (addresses + k.arguments(context, row).load()).load()
        flag = k.at(buffer + k.of_row(row, "begin")).view(BOOL).load()
        following[0] = flag.select(number + 1, following[0])
    return following[0]


def _mailbox(board: Pointer, part: Index) -> Pointer:
    return board + (part + 1) * BOARD_LINE


def _share(k: _Function, context: Value, board: Pointer, row: Value) -> None:
    parts = k.of_row(row, "parts")
    # A worker may start at once, and on any part, so all the counts come first.
    for part in k.range(0, parts):
        k.post(_mailbox(board, part) + _CLAIMED, 0)
    for part in k.range(1, parts):
        k.post(_mailbox(board, part) + _CONTEXT, context)
        k.post(_mailbox(board, part) + _ROW, row)
    _do_chunks(k, context, board, row, 0, parts)
    for part in k.range(1, parts):
        posted, spins = _mailbox(board, part) + _ROW, [k.word(0)]
        with k.when(k.peek(posted).equals(row)):
            k.exchange(posted, row, 0)
        with k.repeat(spins) as again:
            is_busy = k.peek(posted).differs(0)
            with k.when(is_busy):
                k.spin(board, spins[0])
            spins[0] += 1
            again(is_busy)


def _do_chunks(
    k: _Function, context: Value, board: Pointer, row: Value, thread: Index, visits: Value
) -> None:
    """Those that nobody has claimed, of so many parts from the thread's own on."""
    parts, chunks = k.of_row(row, "parts"), k.of_row(row, "chunks")
    for visit in k.range(0, visits):
        part = divmod(k.word(visit + thread), parts)[1]
        with k.repeat() as again:
            chunk = k.count(_mailbox(board, part) + _CLAIMED)
            with k.when(chunk < chunks):
                k.call_kernel(context, row, thread, part * chunks + chunk, parts * chunks)
            again(chunk + 1 < chunks)


def _serve(k: _Function) -> Value:
    """A worker's loop. It returns once no run has been under way for a while."""
    board, part = k.at(k.parameter("board")), k.parameter("part")
    mailbox, idle = _mailbox(board, part), [k.word(0)]
    with k.repeat(idle) as again:
        row = k.peek(mailbox + _ROW)
        with k.when(row.equals(0)):
            k.spin(board, idle[0])
        with k.when(row.differs(0)), k.when(k.exchange(mailbox + _ROW, row, row | _TAKEN)):
            # In a short step, a look at the other parts would only delay its end.
            visits = (k.of_row(row, "chunks") > 1).select(k.of_row(row, "parts"), 1)
            _do_chunks(k, k.peek(mailbox + _CONTEXT), board, row, part, visits)
            k.post(mailbox + _ROW, 0)
        idle[0] = row.equals(0).select(idle[0] + 1, 0)
        with k.when((idle[0] & _SPINS_PER_YIELD - 1).equals(0) & row.equals(0), idle):
            is_running = k.peek(board + BOARD_CONTEXT).differs(0)
            idle[0] = is_running.select(k.word(0), idle[0])
        again(idle[0] < _SPINS_PER_YIELD * _YIELDS_BEFORE_PARKING)
    return idle[0].astype(I64)


def driver_module(architecture: str) -> str:
    """For any processor of that architecture, with an entry for each system's convention."""
    functions, declarations = {}, set[str]()
    serving = "i64 %board, i64 %part"
    for name, parameters, write in (
        ("run", "i64 %context, i64 %first", _run),
        ("serve", serving, _serve),
    ):
        function = _Function(architecture)
        functions[f"i64 @{name}_ccc({parameters})"] = function.body(write(function))
        declarations.update(function.declarations.values())
    other_conventions = _PLATFORMS[architecture].other_conventions
    for convention in other_conventions:
        call = f"%result = call i64 @serve_ccc({serving})\nret i64 %result"
        functions[f"{convention} i64 @serve_{convention}({serving})"] = call
    for convention in ("ccc", *other_conventions):
        functions |= builtin_functions(architecture, convention)
    return llvm.module_text(functions, declarations)
