"""From a float graph and a placement to the quantized graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from qrt.backend_cpu.registry import Trait, has_trait, registrations
from qrt.graph import OMITTED, Graph, Operator, Quantization, Tensor
from qrt.graph.builder import GraphBuilder, Operand, activation, constant
from qrt.optimize.quantizing import constants, kernels, recurrent
from qrt.optimize.quantizing.calibration import Calibration
from qrt.optimize.quantizing.histogram import fixed_grid, per_tensor
from qrt.optimize.quantizing.kernels import ALL_FLOAT, FLOAT, Precision
from qrt.optimize.quantizing.placement import Placement
from qrt.optimize.quantizing.products import Product
from qrt.optimize.quantizing.recipe import Recipe
from qrt.optimize.quantizing.weights import BIAS_LIMITS, Format, Rounded, round_weights

Rounder = Callable[[int, Product, Format, int], Rounded]
"""Takes an operator's index, its product, the format, and its input's index in the new graph."""

_UINT8_OFFSET = 128
_FEWEST_BLOCKWISE_CHANNELS = 4  # that LiteRT's own kernel takes


class Rewriter:
    """A tensor of the float graph keeps its index, and gains a version for each grid it is on."""

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        recipe: Recipe,
        calibration: Calibration | None = None,
        ends: Mapping[int, str] | None = None,
    ) -> None:
        """`ends` has the types of the inputs and outputs that are to be integers."""
        self._graph, self.placement, self._ends = graph, placement, ends or {}
        self._calibration, self._recipe = calibration, recipe
        self.builder = GraphBuilder.rewriting(graph)
        self.weights: dict[int, Rounded] = {}  # by operator
        self._made: dict[int, int] = {}  # the version that is computed, where it is not float
        self._conversions: dict[tuple[object, ...], int] = {}
        self.builder.inputs = [self._input(at) for at in graph.inputs]

    def rewrite(self, rounder: Rounder, indices: Iterable[int] | None = None) -> Graph:
        """`indices` counts through the operators, for a progress bar."""
        for index in range(len(self._graph.operators)) if indices is None else indices:
            operator, precision = self._graph.operators[index], self.placement.precisions[index]
            if precision == ALL_FLOAT:
                inputs = tuple(self._as(at, FLOAT) for at in operator.inputs)
                self.builder.operators.append(replace(operator, inputs=inputs))
            elif kernels.weights_of(operator):
                self._product(index, operator, precision, rounder)
            elif precision.activations == FLOAT:
                self._hybrid(operator, precision.weights)
            elif has_trait(operator, Trait.RECURRENT):
                self._lstm(operator)
            elif has_trait(operator, Trait.SAME_SCALE):
                self._same_scale(operator, precision.activations)
            else:
                self._rescaling(operator, precision.activations)
        return self.builder.build(*map(self._output, self._graph.outputs))

    def made(self, at: int) -> Tensor:
        """A tensor of the float graph, as the new one computes it."""
        return self.builder.tensors[self._made.get(at, at)]

    def _product(
        self, index: int, operator: Operator, precision: Precision, rounder: Rounder
    ) -> None:
        product, type = Product(self._graph, operator), precision.activations
        x = self._as(product.input, type)
        source = self.builder.tensors[x]
        rounded = rounder(index, product, self._format(product, precision.weights, source), x)
        self.weights[index] = rounded
        if source.quantization:
            bias = constants.integer_bias(product.bias_name, rounded.bias, source, rounded.weights)
        else:
            bias = constant(product.bias_name, rounded.bias)
        self._emit(operator, product.operands(x, rounded.weights, bias), type)

    def _format(self, product: Product, type: str, x: Tensor) -> Format:
        format = Format(type)
        if x.quantization:
            format = format._replace(bias_unit=x.quantization.scale * BIAS_LIMITS[x.type])
        if product.operator.name != "FULLY_CONNECTED":
            return format
        size = self._recipe.block_size
        has_kernel = type == "int4" and product.channels >= _FEWEST_BLOCKWISE_CHANNELS
        if size and has_kernel and product.depth % size == 0:
            return format._replace(block_size=size)
        return format._replace(per_tensor=self._recipe.per_tensor_dense)

    def _hybrid(self, operator: Operator, type: str) -> None:
        first, *others = operator.inputs
        tensors = self._graph.tensors
        if operator.name == "EMBEDDING_LOOKUP" and type == "int4":
            # It is rounded as the layer that gives the logits is, whose weights it often shares.
            product = Product(self._graph, replace(operator, name="FULLY_CONNECTED"))
            rounded = round_weights(product, self._format(product, type, tensors[first]))
            self._emit(operator, [first, rounded.weights], FLOAT)
        elif operator.name == "EMBEDDING_LOOKUP":
            table = constants.symmetric(tensors[others[0]], by_row=True)
            self._emit(operator, [first, table], FLOAT)
        elif has_trait(operator, Trait.LOOKUP):  # it has no hybrid kernel, so it gathers integers
            table = constants.symmetric(tensors[first])
            self._emit(operator, [table, *others], "int8", table.quantization)
        else:
            inputs = [self._as(first, FLOAT), *recurrent.hybrid_operands(self._graph, operator)]
            self._emit(operator, inputs, FLOAT)

    def _lstm(self, operator: Operator) -> None:
        assert self._calibration
        x, grid = self._as(operator.inputs[0], "int8"), self._grid(operator.outputs[0], "int8")
        cell = self._calibration.histogram(operator.inputs[recurrent.CELL_STATE])
        inputs, intermediates = recurrent.integer_operands(
            self._graph, operator, self.builder.tensors[x], grid, max(-cell.low, cell.high)
        )
        operator = replace(operator, intermediates=self.builder.add_all(intermediates))
        self._emit(operator, [x, *inputs], "int8", grid)

    def _same_scale(self, operator: Operator, type: str) -> None:
        """The output of a lone input goes on with whatever grid that has."""
        first, *others = kernels.real_inputs(self._graph, operator)
        grid = self._grid(operator.outputs[0], type)
        if not others and self.made(first).type == type:
            grid = self.made(first).quantization or grid
        self._emit(operator, [self._as(at, type, grid) for at in operator.inputs], type, grid)

    def _rescaling(self, operator: Operator, type: str) -> None:
        fixed = registrations()[operator.name].output_range
        inputs = [self._as(at, type) for at in operator.inputs]
        self._emit(operator, inputs, type, fixed_grid(*fixed, type) if fixed else None)

    def _emit(
        self,
        operator: Operator,
        inputs: Iterable[Operand],
        type: str,
        grid: Quantization | None = None,
    ) -> None:
        """Append an operator with new inputs, and with outputs of `type`."""
        operands = self.builder.add_all(inputs)
        if type != FLOAT:
            for at in kernels.real_outputs(self._graph, operator):
                self._made[at] = self._version(at, type, grid or self._grid(at, type))
        outputs = tuple(self._made.get(at, at) for at in operator.outputs)
        # An int16 ADD or SUB would otherwise take its scales for powers of two.
        changes = {"pot_scale_int16": False, "asymmetric_quantize_inputs": type == FLOAT}
        options = {name: changes.get(name, value) for name, value in operator.options.items()}
        self.builder.operators.append(
            replace(operator, inputs=operands, outputs=outputs, options=options, version=None)
        )

    def _as(self, at: int, type: str, grid: Quantization | None = None) -> int:
        """The index of a tensor's version in `type`, on `grid` if that matters."""
        if at == OMITTED or self._graph.tensors[at].type != FLOAT:
            return at
        made = self.made(at)
        if made.type == type and (grid is None or _key(grid) == _key(made.quantization)):
            return self._made.get(at, at)
        if type != FLOAT and grid is None:
            grid = self._grid(at, type)
        key = at, type, _key(grid)
        if key not in self._conversions:
            self._conversions[key] = self._converted(at, type, grid)
        return self._conversions[key]

    def _converted(self, at: int, type: str, grid: Quantization | None) -> int:
        source, tensor = self._made.get(at, at), self._graph.tensors[at]
        if grid is None:
            self.builder.tensors[at] = replace(tensor, name=f"{tensor.name}/{type}")
            return self.builder.operator("DEQUANTIZE", [source], [at])
        if tensor.data is not None:
            return self.builder.add(constants.on_grid(tensor, type, grid))
        if (self.made(at).type, type) == ("int8", "int16"):  # which tflite-runtime 2.14 lacks
            source = self._as(at, FLOAT)
        return self.builder.operator(
            "QUANTIZE", [source], [self._version(at, type, grid, f"/{type}")]
        )

    def _version(self, at: int, type: str, grid: Quantization, suffix: str = "") -> int:
        tensor = self._graph.tensors[at]
        version = activation(tensor.name + suffix, tensor.shape, type, grid)
        return self.builder.add(replace(version, shape_signature=tensor.shape_signature))

    def _grid(self, at: int, type: str) -> Quantization:
        assert self._calibration
        return self._calibration.grid(at, type)

    def _input(self, at: int) -> int:
        """The kernels are signed, so a uint8 input is converted at once."""
        type = self._ends.get(at)
        if type is None:
            return at
        if type != "uint8":
            self._made[at] = self._version(at, type, self._grid(at, type))
            return self._made[at]
        grid = self._grid(at, "int8")
        unsigned = self._version(at, type, _unsigned(grid))
        signed = self._version(at, "int8", grid, "/int8")
        self._made[at] = self.builder.operator("QUANTIZE", [unsigned], [signed])
        return unsigned

    def _output(self, at: int) -> int:
        """Whichever version it is, it takes over the output's name."""
        type, tensors = self._ends.get(at, FLOAT), self.builder.tensors
        result = self._as(at, "int8" if type == "uint8" else type)
        if type == "uint8":
            unsigned = self._version(at, type, _unsigned(tensors[result].quantization))
            result = self.builder.operator("QUANTIZE", [result], [unsigned])
        made, name = self._made.get(at, at), self._graph.tensors[at].name
        if result != made and at not in self._graph.inputs:
            tensors[made] = replace(tensors[made], name=f"{name}/{tensors[made].type}")
        tensors[result] = replace(tensors[result], name=name)
        return result


def _key(grid: Quantization | None) -> tuple[float, int] | None:
    return (grid.scale, grid.zero_point) if grid else None


def _unsigned(grid: Quantization | None) -> Quantization:
    assert grid
    return per_tensor(grid.scale, grid.zero_point + _UINT8_OFFSET)
