"""What the driver's native code and Python agree on: the table of steps, and a run's context."""

from __future__ import annotations

import numpy as np

SHARE_BITS = 20
"""A call does the share [begin, end) of a kernel's work, in units of 2^-SHARE_BITS."""

CALL, JUMP, JUMP_UNLESS, LEAVE = range(4)
"""A row's action. The driver leaves a NumPy step to Python, and the last row ends the run."""

ROW_FIELDS = (
    "action",
    "kernel",  # its offset in the code
    "arguments",  # where the numbers of its buffers start; of JUMP_UNLESS, that of the flag's
    "begin",  # of the share; of JUMP_UNLESS, the flag's offset in its buffer
    "end",
    "parts",  # for threads: in an Image the most that the work allows, once linked what pays
    "chunks",  # of each part, which other threads may take over; the linker sets it
    "cycles",  # a rough cost
    "target",  # the row that a jump goes to
)
ROW = np.dtype([(name, np.int64) for name in ROW_FIELDS])

CONTEXT_FIELDS = (
    *("rows", "code", "arguments", "addresses", "status", "scratch", "board"),  # addresses
    "scratch_pitch",  # the bytes between one thread's scratch memory and the next one's
    "last_row",
    "threads",
    "cycles",  # after which the driver returns to Python
)
CONTEXT = np.dtype([(name, np.int64) for name in CONTEXT_FIELDS])

CYCLES_PER_CALL = 200_000_000
"""A longer run returns to Python in between, which lets Ctrl-C through."""

FAULTED = -1
"""The driver returns this if a step reported a fault, else how many rows it is from the last."""

STATUS_WORDS = 3
"""A fault's number, or zero, and two details."""

# The board is what a run shares with the worker threads. Its first line holds the context of the
# run that has the workers, and the function that yields the core. The others are mailboxes.
BOARD_CONTEXT, BOARD_YIELD = 0, 1
BOARD_LINE = 16  # words, so that no two mailboxes share a cache line or its neighbour
MOST_THREADS, MOST_CHUNKS = 64, 16  # Their product with a share must fit 32 bits.
