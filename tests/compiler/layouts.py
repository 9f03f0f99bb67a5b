"""Random graphs in which an operator's operands arrive as views, and its results leave as views.

A view has any strides, so these hold each rule to what its kernel assumes.
"""

import contextlib
import functools
import zlib
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import qrt
from qrt.backend_cpu.registry import INTERNAL
from qrt.bundle.request import holds
from qrt.cker.arithmetic.half import Half
from qrt.compiler import schedule
from qrt.compiler.ir.assume import BrokenAssumption
from qrt.compiler.lowering import attention, half
from qrt.format.schema import default_options
from qrt.graph import OMITTED, Model, Quantization
from qrt.numerics import PROFILES
from qrt.runtime import buckets
from tests.compiler.harness import eager_threads, guard_pages, recorded_plans
from tests.compiler.sized_operators import RUNS, Case, kinds
from tests.kit import GraphBuilder, assert_same, constant, random_array, tensor
from tests.kit.firmware import assert_exports, shapes_of
from tests.kit.planning import compiled, is_native

INDEX, FLAG = tensor((), "int32"), tensor((), "bool")
_ATTEMPTS = 200  # to find sizes that the operator takes
_PASSES = 2  # of a loop
HALF_TOLERANCE = 2e-2  # of the largest result, where NumPy does not round the same factors


class Builder(GraphBuilder):
    """Its Model is never written to a file, so it fills in the options' defaults itself."""

    def operator(self, name, inputs, outputs, /, **options):
        return super().operator(name, inputs, outputs, **default_options(name) | options)

    def like(self, x, rank=1):
        """A new tensor of x's type. Shapes follow from the inputs, so any will do but a batch."""
        shape, old = (2,) * rank, self.tensors[x] if isinstance(x, int) else x
        return replace(old, name="", data=None, shape=shape, shape_signature=(-1,) * rank)

    def moved(self, name, x, *operands, **options):
        return self.operator(name, [x, *operands], self.like(x), **options)

    def sliced(self, x, axis, start, stop, step):
        """A start or a stop of None is the axis's end."""
        bounds = ([0] * axis + [start or 0], [0] * axis + [stop or 0], [1] * axis + [step])
        masks = {
            key: (1 << axis + (bound is None)) - 1
            for key, bound in (("begin_mask", start), ("end_mask", stop))
        }
        return self.moved("STRIDED_SLICE", x, *map(constant, bounds), **masks)

    def inlined(self, graph, operands):
        """Add the graph's operators, and give its outputs."""
        known = dict(zip(graph.inputs, operands, strict=True)) | {OMITTED: OMITTED}

        def own(indices):
            for at in indices:
                if at not in known:
                    known[at] = self.add(replace(graph.tensors[at], name=""))
            return tuple(known[at] for at in indices)

        for op in graph.operators:
            fields = {key: own(getattr(op, key)) for key in ("inputs", "outputs", "intermediates")}
            self.operators.append(replace(op, **fields))
        return own(graph.outputs)


def _constant_like(kind, array):
    data = np.array(array, order="C")
    return replace(kind, name="", shape=data.shape, shape_signature=None, data=data)


class Operands:
    """A graph that gives operands as views, and the arrays to feed it in each run."""

    def __init__(self, case, runs):
        self.case, self.graph, self.fed = case, Builder(), [[] for _ in range(runs)]
        self.has_constants = False

    def input(self, kind, arrays):
        for run, array in zip(self.fed, arrays, strict=True):
            run.append(np.asarray(array, order="C"))
        return self.graph.input(self.graph.like(kind, arrays[0].ndim))

    def view(self, kind, arrays, depth):
        """A tensor with these values, but where a broadcast repeats the first of them."""
        if depth == 0 and len({x.shape for x in arrays}) == 1 and self.case.rng.random() < 0.2:
            self.has_constants = True
            return self.graph.add(_constant_like(kind, arrays[0]))
        if depth == 0 or kind.dtype.hasobject:
            x = self.input(kind, arrays)
            is_computed = kind.type in ("float32", "int8", "uint8") and self.case.rng.random() < 0.3
            return self.graph.moved("MAXIMUM", x, x) if is_computed else x
        if arrays[0].ndim == 0:
            x = self.view(kind, [array[None] for array in arrays], depth)
            return self.graph.moved("RESHAPE", x, constant(np.zeros(0, np.int32)))
        hide = self.case.choose(self._slice, self._step, self._reverse, self._turn, self._broadcast)
        arrays, reveal = hide(arrays, int(self.case.rng.integers(arrays[0].ndim)))
        return reveal(self.view(kind, arrays, depth - 1))

    def declare(self, x, kind):
        """Give an operand its scales, and the shape from which a variable takes its own."""
        own = self.graph.tensors[x]
        keeps_its_shape = own.data is not None or kind.shape[:1] == (1,)  # or it would be a batch
        declared = own if keeps_its_shape else replace(kind, name=own.name)
        self.graph.tensors[x] = replace(declared, quantization=kind.quantization)

    def _among_others(self, array, axis, size, part):
        shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
        larger = random_array(shape, array.dtype, self.case.rng)
        larger[(slice(None),) * axis + (part,)] = array
        return larger

    def _slice(self, arrays, axis):
        before, after = self.case.choose((0, 1), (1, 0), (2, 3))
        part = slice(before, -after or None)
        larger = [self._among_others(x, axis, before + x.shape[axis] + after, part) for x in arrays]
        return larger, lambda x: self.graph.sliced(x, axis, part.start, part.stop, 1)

    def _step(self, arrays, axis):
        step = self.case.choose(2, 2, 3, -2)
        larger = [
            self._among_others(x, axis, abs(step) * x.shape[axis], np.s_[::step]) for x in arrays
        ]
        return larger, lambda x: self.graph.sliced(x, axis, None, None, step)

    def _reverse(self, arrays, axis):
        flipped = [np.flip(x, axis) for x in arrays]
        return flipped, lambda x: self.graph.sliced(x, axis, None, None, -1)

    def _turn(self, arrays, _):
        axes = self.case.rng.permutation(arrays[0].ndim)
        back = constant(np.argsort(axes).tolist())
        return [x.transpose(axes) for x in arrays], lambda x: self.graph.moved("TRANSPOSE", x, back)

    def _broadcast(self, arrays, axis):
        ruler = self.input(FLAG, [np.zeros(x.shape, bool) for x in arrays])
        shape = self.graph.operator("SHAPE", [ruler], INDEX)
        firsts = [
            x.take([0], axis) if x.shape[axis] else x.sum(axis, x.dtype, keepdims=True)
            for x in arrays
        ]
        return firsts, lambda x: self.graph.moved("BROADCAST_TO", x, shape)


def _sent_on(case, graph, x, array):
    """A use of a result that fusion may fold into the Op that makes it."""
    if array.ndim == 0 or array.dtype.hasobject:
        return x
    axis, axes = int(case.rng.integers(array.ndim)), case.rng.permutation(array.ndim).tolist()
    uses = [
        lambda: x,
        lambda: graph.moved("TRANSPOSE", x, constant(axes)),
        lambda: graph.sliced(x, axis, None, None, case.choose(-1, 2)),
        lambda: graph.moved("CONCATENATION", x, x, axis=axis),
    ]
    if array.dtype.name in ("float32", "int8", "uint8"):
        uses.append(lambda: graph.moved("MAXIMUM", x, graph.sliced(x, axis, None, None, -1)))
    return case.choose(*uses)()


class Sample(NamedTuple):
    model: Model
    runs: list  # of inputs. Several share a plan with live extents.
    must_be_native: bool
    numerics: str
    threads: int
    guards_the_front: bool  # of each buffer, or else its end
    precision: str = "float32"


def _result(run, inputs):
    """The outputs, or None if qrt refuses the inputs."""
    with contextlib.suppress(qrt.Error):
        return list(run(*inputs))


def with_free_inputs(model, shapes):
    graph, tensors = model.graphs[0], list(model.graphs[0].tensors)
    for at, shape in zip(graph.inputs, shapes):
        tensors[at] = replace(tensors[at], shape=shape, shape_signature=(-1,) * len(shape))
    return Model((replace(graph, tensors=tuple(tensors)), *model.graphs[1:]))


def _with_fed_constants(case, model):
    """Some weights become inputs. It gives their values too."""
    graph, tensors, fed = model.graphs[0], list(model.graphs[0].tensors), {}
    for at, x in enumerate(graph.tensors):
        is_weight = x.data is not None and x.shape and (x.quantization or x.type == "float32")
        if is_weight and not x.is_variable and case.rng.random() < 0.3:
            tensors[at], fed[at] = replace(x, data=None), x.data
    graph = replace(graph, tensors=tuple(tensors), inputs=(*graph.inputs, *fed))
    return Model((graph, *model.graphs[1:])), list(fed.values())


def _operator(kind, seed):
    """A model that NumPy runs, with its inputs for each run and the results of the first."""
    make, types = kinds()[kind]
    for attempt in range(_ATTEMPTS):
        rng = np.random.default_rng([zlib.crc32(kind.encode()), seed, attempt])
        case = Case(types[rng.integers(len(types))], rng)
        try:
            model = make(case)
        except qrt.Error:  # Its window does not fit.
            continue
        graph = model.graphs[0]
        runs = [
            [case.array(x, n, graph.tensors[x].dtype) for x in graph.inputs] for n in range(RUNS)
        ]
        model, weights = _with_fed_constants(case, model)
        runs = [[*inputs, *weights] for inputs in runs]
        model = with_free_inputs(model, [x.shape for x in runs[0]])
        if (results := _result(qrt.Executor(model, jit=False).run, runs[0])) is not None:
            return case, model, runs, results
    raise AssertionError(f"{kind} takes none of the sizes that were tried")


def _per_tensor(x):
    """Views cannot follow a channel axis."""
    if x.quantization is None or x.quantization.per_tensor:
        return x
    return replace(x, quantization=Quantization(np.float32([1]), np.zeros(1, np.int64)))


def _in_branch(case, main, graphs, body, operands, results):
    flag = main.operator("LESS", [main.inputs[0], constant(case.choose(0, 1))], FLAG)
    graphs.append(body)
    branches = dict.fromkeys(("then_subgraph_index", "else_subgraph_index"), len(graphs) - 1)
    outputs = [main.like(body.tensors[at]) for at in body.outputs]
    return main.operator("IF", [flag, *operands], outputs, **branches)


def _in_loop(case, main, graphs, body, operands, results):
    """The results are carried, and so are some operands, which keeps the work in the loop."""
    kinds = [main.tensors[at] for at in operands] + [body.tensors[at] for at in body.outputs]
    condition, step = Builder(), Builder()
    going = condition.operator("LESS", [condition.input(INDEX), constant(_PASSES)], FLAG)
    count = step.operator("ADD", [step.input(INDEX), constant(1)], INDEX)
    for kind in kinds:
        condition.input(condition.like(kind))
    given = [step.input(step.like(kind)) for kind in kinds][: len(operands)]
    carried = [
        step.moved("RESHAPE", x, step.operator("SHAPE", [x], INDEX))
        if case.rng.random() < 0.5
        else x
        for x in given
    ]
    graphs += [condition.build(going), step.build(count, *carried, *step.inlined(body, given))]
    starts = [
        _constant_like(kind, np.zeros(case.choose(x.shape, (1,) * x.ndim), x.dtype))
        for kind, x in zip(kinds[len(operands) :], results)
    ]
    callees = {"cond_subgraph_index": len(graphs) - 2, "body_subgraph_index": len(graphs) - 1}
    inputs = [main.inputs[0], *operands, *starts]
    outputs = main.operator("WHILE", inputs, [INDEX, *map(main.like, kinds)], **callees)
    return outputs[-len(starts) :]


def random_sample(kind, seed):
    case, model, runs, results = _operator(kind, seed)
    core, is_live = model.graphs[0], case.rng.random() < 0.5
    is_live &= not any(op.name.startswith(INTERNAL) for op in core.operators)
    is_last_alone = not is_live and case.rng.random() < 0.3
    runs = runs if is_live else runs[-1:] if is_last_alone else runs[:1]

    operands, views = Operands(case, len(runs)), []
    for at, arrays in zip(core.inputs, zip(*runs)):
        x = operands.view(_per_tensor(core.tensors[at]), arrays, case.choose(0, 1, 1, 2, 3))
        operands.declare(x, core.tensors[at])
        views.append(x)
    made = operands.graph.inlined(core, views)
    # The body of a loop or a branch takes the views, or else makes them.
    call = case.choose(None, None, _in_branch, _in_loop) if made else None
    whole, viewing = operands.graph.build(*made), operands.graph.build(*views)
    viewing = replace(viewing, operators=viewing.operators[: -len(core.operators)])

    main, graphs = Builder(), list(model.graphs)
    main.input(INDEX)
    given, body = [main.input(whole.tensors[at]) for at in whole.inputs], whole
    if call and case.rng.random() < 0.5:
        given, body = main.inlined(viewing, given), core
    made = call(case, main, graphs, body, given, results) if call else main.inlined(body, given)
    made = [made] if isinstance(made, int) else made
    graphs[0] = main.build(*(_sent_on(case, main, x, array) for x, array in zip(made, results)))

    fed = [[np.zeros((), np.int32), *inputs] for inputs in operands.fed]
    is_empty = not all(x.size for x in (*runs[0], *results))
    is_plain = not (is_live or is_last_alone or is_empty or call or operands.has_constants)
    setting = (
        case.choose("default", "default", *PROFILES),
        case.choose(1, 1, 3),
        case.choose(False, True),
    )
    return Sample(Model(tuple(graphs)), fed, is_plain and is_native(model, setting[0]), *setting)


def _shapes(inputs):
    return tuple(x.shape for x in inputs)


def _bucket(sample):
    """It holds all the runs whose inputs are not empty. For one run, it is that run's shapes."""
    first, *others = map(_shapes, sample.runs)
    return functools.reduce(buckets.widened, (x for x in others if all(sum(x, ()))), first)


def _native_runner(sample, threads):
    """As `Executor.run`, but without the exact plans that come before a bucket's."""
    executor, bucket = (
        qrt.Executor(
            sample.model, threads=threads, numerics=sample.numerics, precision=sample.precision
        ),
        _bucket(sample),
    )

    @functools.cache
    def program():
        with contextlib.suppress(qrt.Error):
            return executor._dispatcher._whole.plan_bucket(bucket)

    def run(*inputs):
        is_in_bucket = len(sample.runs) > 1 and holds(bucket, _shapes(inputs))
        return program().run(inputs) if is_in_bucket and program() else executor.run(*inputs)

    return run


def in_numpy(sample):
    """The outputs of each run, or None where it is refused."""
    reference = qrt.Executor(sample.model, jit=False, numerics=sample.numerics)
    return [_result(reference.run, inputs) for inputs in sample.runs]


def assert_matches_numpy(sample):
    """Native code gives NumPy's results, and refuses what NumPy refuses."""
    tolerance = HALF_TOLERANCE if sample.precision == "half" else 1e-4
    expected = in_numpy(sample)
    setting = eager_threads() if sample.threads > 1 else guard_pages(sample.guards_the_front)
    with setting, recorded_plans() as plans:
        run = _native_runner(sample, sample.threads)
        for number, (inputs, want) in enumerate(zip(sample.runs, expected)):
            got = _result(run, inputs)
            assert (got is None) == (want is None), f"run {number}: only one side refuses it"
            if want is None:
                break  # The state is undefined after an error.
            for x, y in zip(got, want, strict=True):
                assert_same(x, y, tolerance, f"run {number}:")
    if sample.must_be_native:
        assert not any(plan.manifest.numpy_steps for plan in plans), "a view made it run in NumPy"


@contextlib.contextmanager
def half_everywhere():
    """Half precision also takes first layers, and products that are too small to gain."""
    with (
        mock.patch.object(schedule, "past_the_front_end", lambda g: {x.number for x in g.calls}),
        mock.patch.multiple(half, _FEWEST_TERMS=dict.fromkeys(Half, 1), _FEWEST_CHANNELS=1),
        mock.patch.object(attention, "_ROWS_TO_PAY_FOR_PACKING", 16),
    ):
        yield


def assert_exported(sample, target):
    """An export takes fixed shapes, so this is of the first run, twice."""
    inputs = sample.runs[0]
    choices = {"numerics": sample.numerics, "shapes": shapes_of(inputs)}
    try:
        assert_exports(sample.model, target, *inputs, tolerance=1e-4, **choices)
    except qrt.Error as error:
        assert not (sample.must_be_native and "no native code" in str(error)), error
        if in_numpy(sample)[0] is not None:
            raise


def assert_compiles(sample, isa):
    """For an instruction set that this processor need not have."""
    try:
        compiled(sample.model, isa, _bucket(sample), sample.numerics, precision=sample.precision)
    except BrokenAssumption:
        raise
    except qrt.LimitError:  # A guessed capacity is the cause, and the runtime would guess none.
        pass
    except qrt.Error:  # The runtime would refuse these shapes too, or plan for each exactly.
        assert len(sample.runs) > 1 or in_numpy(sample) == [None]
