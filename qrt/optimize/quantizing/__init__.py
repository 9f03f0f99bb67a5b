"""Post-training quantization. docs/quantizing.md describes the methods.

    reading -> prepare -> equalizing -> calibration -> placement -> rewrite, fitting -> mending

`api` is the entry point, `quantizer` holds the stages together, and `kernels` is the table of what
TFLite can compute in integers. `choosing` runs the stages for one recipe after another, until
`judging` finds that the result works.
"""
