"""The stack's bound against the measured peak, and the check that an object stands alone."""

import pytest

import qrt
from qrt.compiler.standalone import listing
from qrt.compiler.standalone.kernel import DirectKernel
from tests.compiler.networks import Network
from tests.kit import one_operator, tensor
from tests.kit.firmware import Firmware

NEGATION = one_operator("NEG", [tensor((4,), "int32")], [tensor((4,), "int32")])
ONE_OF_EACH_SYNTAX = [
    "x86-64-v2",
    "cortex-a72",
    "armv7-a",
    "cortex-m0plus",
    "cortex-m4",
    "rv32imc",
    "wasm32",
]


@pytest.fixture
def added(monkeypatch):
    """Puts lines of IR at the start of every kernel, and one into the module."""

    def add(*lines, declaration=""):
        finish = DirectKernel.finish

        def extended(kernel):
            kernel.entry[:0], kernel.declarations["added"] = lines, declaration
            return finish(kernel)

        monkeypatch.setattr(DirectKernel, "finish", extended)

    return add


def measured(model, target):
    """The peak, which `run` holds to the bound, and what the bound has to spare."""
    firmware = Firmware(model, target)
    (run,) = firmware.run(firmware.random_inputs())
    return run.stack_bytes, firmware.code.stack_bytes - run.stack_bytes


@pytest.mark.parametrize("target", ONE_OF_EACH_SYNTAX)
@pytest.mark.parametrize("nbytes", [1000, 8448, 40000])  # which take different instructions
def test_large_frames(added, target, nbytes):
    added(f"%frame = alloca [{nbytes} x i8]", "store volatile i8 1, ptr %frame")
    peak, spare = measured(NEGATION, target)
    assert peak >= nbytes and spare <= 32


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m4", "cortex-m55", "rv32imc"])
def test_the_bound_of_a_real_kernel_is_tight(target):
    net = Network("int8")
    _, spare = measured(net.model(net.conv(net.input(1, 6, 6, 8), 8, size=3)), target)
    assert spare <= listing.HELPER_STACK_BYTES


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-m3", "rv32imc"])
def test_the_deepest_helpers_fit_their_allowance(target):
    """This takes a product, a quotient and a difference of soft doubles."""
    measured(one_operator("FLOOR_MOD", [tensor((9,))] * 2, [tensor((9,))]), target)


@pytest.mark.parametrize("target", ONE_OF_EACH_SYNTAX)
def test_export_refuses_code_that_calls_libm(added, target):
    load, store = "%x = load float, ptr %buffer0", "store volatile float %y, ptr %buffer0"
    added(load, "%y = call float @llvm.sin.f32(float %x)", store)
    with pytest.raises(qrt.UnsupportedError, match="calls sinf"):
        Firmware(NEGATION, target)


@pytest.mark.parametrize("target", ["x86-64-v2", "cortex-m4", "rv32imc", "wasm32"])
@pytest.mark.parametrize(
    ("declaration", "problem"),
    [
        ("@count = internal global i32 0", "writable data"),
        ("@count = internal global i32 1", "writable data"),
        ("@count = constant i32 1", "count is global"),
    ],
)
def test_export_refuses_variables_and_stray_symbols(added, target, declaration, problem):
    added(declaration=declaration)
    with pytest.raises(qrt.UnsupportedError, match=problem):
        Firmware(NEGATION, target)
