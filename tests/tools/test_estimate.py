import shutil
import struct

import pytest

from tools import estimate

CORE = estimate.CORES["cortex-a76"]
ITERATIONS = 50_000
PROGRAMS = "gcc", "qemu-aarch64", estimate.SIMULATOR
pytestmark = pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason=f"needs {PROGRAMS}")


def move(register, number):
    return 0x52800000 | number << 5 | register


def system_call(number, low, high=0):
    """Its argument is high << 16 | low."""
    return [move(8, number), move(0, low), 0x72A00000 | high << 5, 0xD4000001]


def marked_loop(body):
    """A static executable that twice runs a loop between marks."""
    close, exit, count_down = 57, 93, 0x71000421  # subs w1, w1, #1
    unless_zero = 0x54000001 | (-len(body) - 1) % 2**19 << 5
    loop = [move(1, ITERATIONS), *body, count_down, unless_zero]
    run = [*system_call(close, 0x7401, 0x7172), *loop, *system_call(close, 0x7402, 0x7172)]
    words = [*run, *run, *system_call(exit, 0)]
    address, headers, size = 0x400000, 120, 120 + 4 * len(words)
    elf = struct.pack("<16s2HI", b"\x7fELF\2\1\1", 2, 183, 1)
    elf += struct.pack("<3QI6H", address + headers, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    elf += struct.pack("<2I6Q", 1, 5, 0, address, address, size, size, 4096)
    return elf + struct.pack(f"<{len(words)}I", *words)


# By Arm's optimization guide, an A76 starts two vector fadds in a cycle, and each takes two.
@pytest.mark.parametrize(("sums", "cycles"), [(1, 16), (8, 4)])
def test_a_loop_is_bound_by_latency_or_by_throughput(sums, cycles, tmp_path):
    additions = [0x4E3FD400 | n % sums * 0b100001 for n in range(8)]  # fadd vN.4s, vN.4s, v31.4s
    program = tmp_path / "loop"
    program.write_bytes(marked_loop(additions))
    program.chmod(0o755)
    (run,) = estimate.emulate(CORE.emulator, [program], {})
    assert run.instructions == 10 * ITERATIONS + 5
    assert estimate.cycles(CORE, run) == pytest.approx(cycles * ITERATIONS, rel=0.05)


def test_a_missing_program_is_named_before_any_emulation(monkeypatch, tmp_path):
    (tmp_path / "ready").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["estimate", "cortex-a76", "x.tflite", f"--root={tmp_path}"])
    with pytest.raises(SystemExit, match="install gcc, qemu-aarch64, llvm-mc-19"):
        estimate.main()
