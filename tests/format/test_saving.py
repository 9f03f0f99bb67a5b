"""Models that are saved as C arrays."""

import shutil
import subprocess

import pytest

from qrt.format import load
from qrt.format.model import load_with_file
from qrt.format.writer.destination import Destination
from tests.kit import one_operator, tensor

MODEL = one_operator("ABS", [tensor((4,))], [tensor((4,))])
PROGRAM = """#include <stdint.h>
#include <stdio.h>
%s
int main(void) {
  fwrite(int_tflite, 1, int_tflite_len, stdout);
  return (uintptr_t)int_tflite %% 16;
}
"""
DECLARATIONS = "extern const unsigned char int_tflite[];\nextern const unsigned int int_tflite_len;"


def save_model(path, content):
    Destination(path, *load_with_file(content)).save(content)


@pytest.mark.parametrize(
    "name", ["a.h", "a.H", "8-bit é.c", "a.tflite.cc", "模型.cpp", "a.tflite", "a.bin"]
)
def test_it_is_read_back(tmp_path, name):
    path = tmp_path / name
    save_model(path, MODEL)
    assert (path.read_bytes() == MODEL) == name.endswith(("tflite", "bin"))
    assert load(path).content == MODEL


@pytest.mark.parametrize(("compiler", "suffix"), [("cc", ".c"), ("c++", ".cc")])
@pytest.mark.parametrize("is_header", [False, True])
def test_a_program_gets_the_bytes_aligned(tmp_path, compiler, suffix, is_header):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    array, main = tmp_path / f"int{'.h' if is_header else suffix}", tmp_path / f"main{suffix}"
    save_model(array, MODEL)
    main.write_text(PROGRAM % ('#include "int.h"\n' * 2 if is_header else DECLARATIONS))
    sources = [main] if is_header else [main, array]
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-o", tmp_path / "main"]
    subprocess.run([compiler, *flags, *sources], check=True)
    assert subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout == MODEL
