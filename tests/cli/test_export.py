"""`qrt export`, and the programs that its users build."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.kit import constant, one_operator, tensor
from tests.kit.platforms import needs_jit
from tests.test_writing import files_of_at_most

pytestmark = needs_jit
INT8, FLOAT = "models/digits_int8.tflite", "models/digits_float32.tflite"
STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs"
TWO_MODELS = """#include <string.h>
#include "first.h"
#include "second.h"
#include "golden.h"
static unsigned char a[FIRST_ARENA_BYTES] __attribute__((aligned(FIRST_ARENA_ALIGNMENT)));
static unsigned char b[SECOND_ARENA_BYTES] __attribute__((aligned(SECOND_ARENA_ALIGNMENT)));
int main(void) {
    static const int shape[SECOND_INPUT_0_RANK] = SECOND_INPUT_0_SHAPE;
    first_init(a);
    second_init(b);
    memcpy(first_input_0(a), golden_input_0[0], FIRST_INPUT_0_BYTES);
    for (int at = 0; at < shape[1] * shape[2]; at++)
        second_input_0(b)[at] = (golden_input_0[0][at] - FIRST_INPUT_0_ZERO_POINT) * FIRST_INPUT_0_SCALE;
    if (first_run(a) || second_run(b)) return 1;
    return memcmp(first_output_0(a), golden_output_0[0], FIRST_OUTPUT_0_BYTES) || second_output_0(b)[3] < 0.9;
}
"""  # noqa: E501


def needs(*programs):
    is_here = sys.platform == "linux" and all(map(shutil.which, programs))
    return pytest.mark.skipif(not is_here, reason=f"needs Linux with {' and '.join(programs)}")


@pytest.mark.parametrize("compiler", [pytest.param(x, marks=needs(x)) for x in ("gcc", "g++")])
def test_two_models_link_into_one_program(qrt, folder, compiler):
    for name, model in ("first", INT8), ("second", FLOAT):
        assert qrt("export", model, "--name", name, "--numerics", "micro", "-o", ".").status == 0
    assert qrt("run", INT8, "models/digits_sample.png", "-o", "golden.h").status == 0
    (folder / "main.c").write_text(TWO_MODELS)
    subprocess.run([compiler, *STRICT, "main.c", "first.o", "second.o", "-o", "main"], check=True)
    subprocess.run("./main", check=True)


@needs("gcc")
@pytest.mark.parametrize("text", ["*/\n#error escaped\n/*", "*??/\n/ x", "a\\\n", "/* é\0{0}"])
def test_text_from_the_model_stays_text(qrt, saved, folder, text):
    indices = replace(tensor((2,), "int32"), name=text)
    model = one_operator("GATHER", [constant([1.0, 2.0]), indices], [tensor((2,), name=text + "'")])
    assert qrt("export", saved(model), "--name", "net", "-o", ".").status == 0
    (folder / "main.c").write_text('#include "net.h"\nint32_t *(*input)(void *) = net_input_0;\n')
    subprocess.run(["gcc", *STRICT, "-c", "main.c"], check=True)


@needs("arm-none-eabi-size")
def test_the_report_has_the_objects_own_sizes(qrt, folder):
    report = qrt("export", INT8, "--target=cortex-m4", "--name=net", "-o", "a/b", "--json").json
    sizes = subprocess.check_output(["arm-none-eabi-size", report["object"]], text=True)
    assert sizes.splitlines()[1].split()[:3] == [str(report["flash_bytes"]), "0", "0"]
    macros = dict(re.findall(r"NET_(ARENA|STACK)_BYTES (\d+)", (folder / "a/b/net.h").read_text()))
    assert report["ram_bytes"] == int(macros["ARENA"]) + int(macros["STACK"])


def test_a_failed_export_leaves_the_last_one(qrt, saved, folder):
    assert qrt("export", INT8, "--target=cortex-m4", "--name=net", "-o", "out").status == 0
    before = {x.name: x.read_bytes() for x in (folder / "out").iterdir()}
    assert qrt("export", saved(b"no model"), "--name=net", "-o", "out").status == 1
    assert {x.name: x.read_bytes() for x in (folder / "out").iterdir()} == before


def test_a_full_disk_leaves_the_last_object_with_its_own_header(qrt, saved, folder):
    small = saved(one_operator("TANH", [tensor((4,), "int8", 0.1)], [tensor((4,), "int8", 2**-7)]))
    options = "--target=cortex-m4", "--name=net", "-o", "out"
    assert qrt("export", small, *options).status == 0
    header_bytes = (folder / "out/net.h").stat().st_size
    assert qrt("export", INT8, *options).status == 0
    before = {x.name: x.read_bytes() for x in (folder / "out").iterdir()}
    with files_of_at_most(header_bytes):
        assert "net.o" in qrt("export", small, *options).err
    assert {x.name: x.read_bytes() for x in (folder / "out").iterdir()} == before


def test_a_model_in_a_header_is_not_overwritten(qrt, folder):
    text = f"unsigned char model[] = {{{','.join(map(str, (folder / INT8).read_bytes()))}}};"
    (folder / "net.h").write_text(text)
    assert "is an input" in qrt("export", "net.h", "--name=net", "-o", ".").err
    assert (folder / "net.h").read_text() == text


def test_mistakes_name_the_way_out(qrt):
    assert "--name net -o build" in qrt("export", INT8).err
    assert "cortex-m55" in qrt("export", INT8, "--target=esp32", "--name=net", "-o", ".").err
    assert "is not a folder" in qrt("export", INT8, "--name=net", "-o", INT8).err
    assert "qrt export" in qrt("compile", INT8, "--target=cortex-m4", "-o", "x.qrtc").err


def test_the_manual_lists_every_target(qrt, pytestconfig):
    pages = (pytestconfig.rootpath / f"docs/cli/{name}.md" for name in ("compile", "export"))
    shown = set(re.findall(r"`([\w+.-]+)`", "".join(page.read_text("utf-8") for page in pages)))
    listed = qrt("export", "--list-targets", "--json").json["targets"]
    assert {name for x in listed for name in (x["name"], *x["also"])} - shown == {"aarch64-generic"}


@needs("arm-none-eabi-gcc", "qemu-system-arm")
def test_the_manual_leads_to_a_program_that_runs(folder, pytestconfig):
    page = (pytestconfig.rootpath / "docs/firmware.md").read_text("utf-8")
    (folder / "main.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    script = f'set -e\nqrt() {{ "{sys.executable}" -m qrt "$@"; }}\n{script}'
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert re.search(r"```text\n(.*?)```", page, re.DOTALL)[1] in done.stdout + done.stderr
