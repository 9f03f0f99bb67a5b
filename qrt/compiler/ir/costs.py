"""What elementwise functions cost, in instructions for each register of 32-bit lanes.

The figures are rough counts of the emitted code. They decide only whether a step is worth a second
thread and how many registers a loop takes at once, so they never change a result.
"""

CAST = 1
ARITHMETIC = 2  # an addition, a multiplication, or a comparison with its select
PIECEWISE_LINEAR = 3  # relu, clip and the like
DEQUANTIZE = 4
NARROW = 6  # add a zero point, clamp and pack
DIVIDE = 6
RESCALE = 10  # a fixed-point multiplication with its rounding
QUANTIZE = DIVIDE + NARROW
REQUANTIZE = RESCALE + NARROW
EXP = 16
TRANSCENDENTAL = 24  # logistic, tanh, gelu, log
WIDE_RESCALE = 2 * RESCALE  # in 64-bit lanes, which fill two registers
LANE_BY_LANE_LOOKUP = 40  # an extract, a scalar load and an insert for each lane
FLOAT64_FUNCTION = 80  # a series in float64, for a result that is rounded to float32 once
FIXED_POINT_FUNCTION = 200  # a reciprocal, root or logarithm, by iteration in 64-bit lanes

LATENCY_BOUND = EXP
"""From this cost on, a float function is one long chain of dependent instructions."""
