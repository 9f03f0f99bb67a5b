import pytest

from tests.backend_cpu.nn.test_convolution import FLOAT, geometry
from tests.compiler.harness import assert_native
from tests.kit import constant, one_operator

pytestmark = pytest.mark.usefixtures("vector_width")


@pytest.mark.parametrize(
    ("shape", "kernel", "padding", "stride", "dilation"),
    [
        ((2, 5, 6, 7, 3), (2, 3, 2, 3, 17), "SAME", (2, 1, 3), (3, 2, 1)),
        ((1, 4, 16, 16, 8), (3, 3, 3, 8, 16), "VALID", (1, 1, 1), (1, 1, 1)),
        ((1, 1, 2, 3, 1), (3, 1, 1, 1, 1), "SAME", (1, 1, 1), (1, 1, 1)),
    ],
)
def test_conv_3d(shape, kernel, padding, stride, dilation):
    *inputs, y = FLOAT.operands(shape, kernel, -1)
    assert_native(
        one_operator("CONV_3D", inputs, [y], **geometry(padding, stride, dilation, "RELU"))
    )


@pytest.mark.parametrize(
    ("size", "padding", "stride", "dilation", "space"),
    [
        ((2, 2, 2), "VALID", (2, 2, 2), (1, 1, 1), (6, 4, 8)),
        ((2, 3, 2), "SAME", (2, 1, 3), (1, 2, 2), (6, 2, 11)),
        ((3, 1, 4), "SAME", (2, 3, 2), (1, 1, 1), (5, 6, 8)),
    ],
)
def test_conv_3d_transpose(size, padding, stride, dilation, space):
    x, weights, bias, y = FLOAT.operands((2, 3, 2, 4, 3), (*size, 5, 3), 3)
    inputs = [constant((2, *space, 5)), weights, x, bias]
    options = geometry(padding, stride, dilation, "RELU6")
    assert_native(one_operator("CONV_3D_TRANSPOSE", inputs, [y], **options))
