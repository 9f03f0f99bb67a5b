"""Each target's object links as its users link it, and runs on its own core."""

import functools
import re
import shutil
import subprocess

import pytest

from qrt.bundle.target import EXPORTED
from tests.compiler.layouts import assert_exported, random_sample
from tests.compiler.networks import Network
from tests.compiler.sized_operators import FAMILIES
from tests.compiler.test_expansions import CASES
from tests.kit import GraphBuilder, constant, one_operator, tensor
from tests.kit.firmware import Firmware, assert_exports, is_refused

NEGATION = one_operator("NEG", [tensor((40,))], [tensor((40,))])
ON_LINUX = "x86-64-v2", "cortex-a72", "armv7-a"


@functools.cache
def classifier():
    """int8 layers with odd sizes, and floats that need more than most cores have."""
    net = Network("int8")
    x = net.depthwise(net.conv(net.input(1, 5, 6, 3), 7, size=3), activation="RELU")
    real = net.graph.operator("DEQUANTIZE", [x], tensor(net.shape(x)))
    for name in "EXP", "SQRT", "FLOOR":
        real = net.graph.operator(name, [real], tensor(net.shape(x)))
    fed = net.graph.operator("ABS", [net.graph.input(tensor((9,)))], tensor((9,)))
    return net.model(x, net.graph.operator("SQRT", [fed], tensor((9,))), real)


@pytest.mark.parametrize("target", [x.name for x in EXPORTED])
def test_each_target_runs(target):
    assert_exports(classifier(), target)


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cortex-m4", "-mfloat-abi=softfp"),
        ("cortex-m55", "-mfloat-abi=softfp"),
        ("cortex-m4+nofp", "-mcpu=cortex-m4 -mfloat-abi=hard"),
        ("cortex-m4", "-fno-short-enums -fshort-wchar"),
        ("cortex-m7+nofp.dp", "-mcpu=cortex-m7+nofp.dp"),
        ("cortex-m0", "-mcpu=cortex-m0"),
        ("rv32imac", "-march=rv32imac"),
        ("x86-64-v2", "-static"),
    ],
)
def test_one_object_serves_other_flags(target, flags):
    assert_exports(NEGATION, target, flags=flags.split())


def printed(folder, *command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    return subprocess.check_output(command, cwd=folder, text=True)


@pytest.mark.parametrize("target", ON_LINUX)
def test_it_links_into_a_shared_library(target, tmp_path):
    firmware = Firmware(classifier(), target)
    (tmp_path / "net.o").write_bytes(firmware.code.content)
    strict = "-Wl,-z,text,--no-undefined,--fatal-warnings"
    printed(tmp_path, *firmware.toolchain.compiler, "-shared", strict, "net.o", "-o", "net.so")
    assert re.search(r"GNU_STACK .* RW ", printed(tmp_path, "readelf", "-lW", "net.so"))


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m55", "rv32imc"])
def test_a_microcontrollers_object_has_only_code_constants_and_the_interface(target, tmp_path):
    (tmp_path / "net.o").write_bytes(Firmware(classifier(), target).code.content)
    sections = printed(tmp_path, "readelf", "-SW", "net.o")
    allocated = re.findall(r"\] (\S+) .* [WX]*A[XMS]* ", sections)
    assert {name.split(".")[1] for name in allocated} == {"text", "rodata"}
    defined = re.findall(r"GLOBAL +\w+ +\d+ (\S+)", printed(tmp_path, "readelf", "-sW", "net.o"))
    tensors = "input_0", "input_1", "output_0", "output_1", "output_2"
    assert {*defined} == {f"net_{name}" for name in ("init", "run", *tensors)}
    printed(tmp_path, "ld.lld-19", "--fatal-warnings", "-r", "net.o", "-o", "again.o")


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m55", "rv32imafc", "wasm32"])
@pytest.mark.parametrize("name", CASES)
def test_special_values(name, target):
    model, inputs, tolerance = CASES[name]
    assert_exports(model, target, runs=[inputs], tolerance=tolerance, numerics="tflite")


@pytest.mark.parametrize("type", ["int8", "uint8", "int16"])
def test_helium_converts_at_scales_that_are_powers_of_two(type):
    graph = GraphBuilder()
    real = [
        graph.operator("DEQUANTIZE", [tensor((1, 8), type, 2.0**-bits, 0)], tensor((1, 8)))
        for bits in (1, 4, 8)
    ]
    doubled = graph.operator("ADD", [real[0], real[0]], tensor((1, 8)))
    scaled = graph.operator("MUL", [real[2], constant([16.0])], tensor((1, 8)))
    whole = [graph.operator("CAST", [x], tensor((1, 8), "int32")) for x in (doubled, scaled)]
    assert_exports(graph.model(*real, *whole), "cortex-m55", tolerance=0)


@pytest.mark.parametrize(
    ("target", "first_seed"), [("cortex-m0plus", 10), ("cortex-m4", 20), ("cortex-m55", 30)]
)
@pytest.mark.parametrize("kind", [make.__name__ for make in FAMILIES])
def test_random_layouts(kind, target, first_seed):
    """Of a few seeds, the first whose graph exports. One with an empty tensor may not."""
    for seed in range(first_seed, first_seed + 5):
        try:
            return assert_exported(random_sample(kind, seed), target)
        except Exception as error:
            if not is_refused(error):
                raise
    pytest.fail("every graph was refused")


@pytest.mark.parametrize(
    "target", ["x86-64-v2", "cortex-m4", "cortex-m33", "cortex-m55", "rv32imc"]
)
def test_these_tests_notice_an_arena_that_is_too_small(target):
    firmware = Firmware(NEGATION, target)
    header = re.sub(r"NET_ARENA_BYTES \d+", "NET_ARENA_BYTES 128", firmware.exported.header)
    firmware.exported = firmware.exported._replace(header=header)
    with pytest.raises(AssertionError, match=r"hard fault|returncode=-11"):
        firmware.run(firmware.random_inputs())
