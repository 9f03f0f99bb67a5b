"""A precompiled file has every plan that its runs ask for."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt.cli import main
from qrt.interpreter import Interpreter
from tests.compiler.harness import eager_threads
from tests.compiler.networks import Network
from tests.kit import (
    GraphBuilder,
    constant,
    language,
    model_of,
    random_array,
    random_inputs,
    tensor,
)
from tests.kit.containers import litertlm_file
from tests.language.long_cache import LongCache
from tests.runtime import models
from tests.runtime.models import floats

pytestmark = pytest.mark.filterwarnings("error")


def convolutions(type="int8"):
    net = Network(type)
    return net.model(net.conv(net.conv(net.input(1, 16, 16, 16), 64, size=3), 40, size=1))


@pytest.fixture
def agrees(precompiled, no_compiler):
    """Whether, with no compiler, the file gives NumPy's results for these runs."""

    def check(content, flags, runs, **options):
        reference = qrt.Executor(content, jit=False, **options)
        expected = [reference.run(*inputs) for inputs in runs]
        model, file = precompiled(content, *flags.split())
        no_compiler()
        executor = qrt.Executor(model, compiled=file, **options)
        return all(
            np.array_equal(got, want)
            for inputs, outputs in zip(runs, expected)
            for got, want in zip(executor.run(*inputs), outputs, strict=True)
        )

    return check


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_number_of_threads_runs_it(agrees, threads):
    with eager_threads():
        assert agrees(convolutions(), "", [random_inputs(convolutions())], threads=threads)


def test_every_signature_and_the_initial_state(precompiled, no_compiler):
    model, file = precompiled(models.accumulator())
    no_compiler()
    add = qrt.Executor(model, compiled=file, signature="add")
    assert_array_equal(add.run(floats(10, 20))[0], [[11, 22]])
    assert_array_equal(add.with_signature("peek").run()[0], [[-11, -22]])
    add.reset_state()
    assert_array_equal(add.run(floats(0, 0))[0], [[1, 2]])


def pairs(*shapes):
    return [[random_array(shape, seed=n) for n in range(2)] for shape in shapes]


@pytest.mark.parametrize(
    ("flags", "shapes"),
    [
        ("--shape a=2,1:40 --shape 1=2,1:40", [(2, 40), (2, 1), (2, 3), *[(2, 7)] * 120]),
        ("--shape a=1:9,1:9 --shape b=1:9,1:9", [(4, 4), (9, 2), (2, 9)]),
        ("--shape a=2,5 --shape b=2,5 --shape a=6,1 --shape b=6,1", [(6, 1), (2, 5), (2, 3)]),
    ],
)
def test_shapes_and_ranges(agrees, flags, shapes):
    assert agrees(models.difference_and_product(), flags, pairs(*shapes))


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("built_in_batch", [False, True])
def test_batches_whole_or_in_turn(agrees, free, built_in_batch):
    runs = [[random_array((size, 6), "int8")] for size in (3, 1, 8)]
    model = models.classifier(free=free, built_in_batch=built_in_batch)
    assert agrees(model, "--shape features=1:8,6", runs)


def test_a_batch_that_is_taken_in_turn_needs_no_shape(agrees):
    assert agrees(models.classifier(), "", [[random_array((5, 6), "int8")]])


def test_sizes_that_outgrow_their_guess(agrees):
    runs = [[np.int32(count), floats(1, 2)] for count in (3, 100, 300)]
    assert agrees(models.counted_loop(models.grown), "", runs)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--numerics litert --numerics micro", {"numerics": "micro"}),
        ("--tensor hidden --tensor 0", {"outputs": ["hidden", 0]}),
        ("", {"signature": "serve"}),
    ],
)
def test_other_options(agrees, flags, options):
    assert agrees(models.classifier(), flags, [[random_array((1, 6), "int8")]], **options)


def test_feedback(agrees):
    runs = [[random_array((2, 3), seed=seed)] for seed in range(3)]
    options = {"feedback": {"difference": "b"}}
    assert agrees(models.difference_and_product(), "--feedback difference=b", runs, **options)


def test_steps_in_numpy(agrees):
    graph = GraphBuilder()
    positions = graph.operator("NEG", [tensor((2,), "int32")], tensor((2,), "int32"))
    words = constant(np.array([b"no", b"yes"], object))
    model = graph.model(graph.operator("GATHER", [words, positions], tensor((2,), "string")))
    assert agrees(model, "", [[np.int32([-1, 0])]])


def test_inner_tensors_on_the_drop_in(precompiled, no_llvm, monkeypatch):
    model, file = precompiled(models.classifier())
    monkeypatch.setenv("QRT_COMPILED", file)
    no_llvm()
    interpreter, x = Interpreter(model), random_array((1, 6), "int8")
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    (hidden,) = (x["index"] for x in interpreter.get_tensor_details() if x["name"] == "hidden")
    assert_array_equal(
        interpreter.get_tensor(hidden), qrt.Executor(model, outputs=[hidden]).run(x)[0]
    )


def test_a_language_model_with_its_embedder(precompiled, no_compiler):
    network, prompt = language.Network(separate_embedder=True), [*range(1, 23)]
    model, file = precompiled(litertlm_file(network.models()))
    no_compiler()
    tokens = qrt.Generator(model, compiled=file).tokens(prompt, max_tokens=5)
    assert list(tokens) == network.greedy(prompt, 5)


def test_a_long_cache_in_float16_at_any_context(precompiled, no_llvm, no_compiler, monkeypatch):
    network, prompt = LongCache(cache_type="float16", prefills=()), [9, 20, 33]
    model, file = precompiled(network.tflite())
    monkeypatch.setenv("QRT_COMPILED", file)
    no_llvm()
    no_compiler()
    tokens = qrt.Generator(model, context=9).tokens(prompt, max_tokens=1)
    assert list(tokens) == [network.logits(prompt).argmax()]


def test_a_process_imports_no_compiler_and_writes_nothing(precompiled):
    model, file = precompiled(models.classifier())
    program = "import sys, qrt; qrt.Executor(sys.argv[1]).run([[0.5] * 6]); print(*sys.modules)"
    environment = os.environ | {"QRT_COMPILED": file, "QRT_CACHE_DIR": "cache"}
    command = [sys.executable, "-W", "error", "-c", program, model]
    modules = subprocess.check_output(command, env=environment, text=True).split()
    assert not [x for x in modules if x.startswith(("llvmlite", "qrt.compiler", "qrt.planning"))]
    assert "qrt.bundle.file" in modules and not os.path.exists("cache")


def test_the_same_inputs_give_the_same_bytes(precompiled):
    flags = ["--target", "cortex-a76", "--target", "haswell", "--shape", "0=1,1:40,1:40,16"]
    model, file = precompiled(convolutions("float32"), *flags)
    settings = {"PYTHONHASHSEED": "7", "QRT_ISA": "generic", "QRT_MAX_CACHE_BYTES": "0"}
    settings |= {"OPENBLAS_CORETYPE": "Nehalem"}
    others = [*flags[2:], *flags[:2], "--target", "x86-64-v3", "-o", "again"]
    command = [sys.executable, "-m", "qrt", "compile", os.path.abspath(model), *others]
    subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
    assert Path("again").read_bytes() == Path(file).read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target pentium", "no target 'pentium'.*cortex-a76"),
        ("--shape 2,3", "is no shape"),
        ("--shape a=2,-1", "is no shape"),
        ("--shape a=2,9:4", "runs backwards"),
        ("--shape a=2,0:4", "starts at 0"),
        ("--shape c=2,3", r"--shape c=2,3: no input.*'a' \(float32\[2, 3\]\)"),
        ("--shape a=2,3,1", "that rank"),
        ("--shape a=2,4:9", r"--shape a=2,4:9: input 'a' is built for"),
        ("--shape a=2,2:3", r"cannot take \[2, 2\]"),
        (" ".join(f"--shape {x}=2,{n}" for x in "ab" for n in range(40)), "1,600 combinations"),
        ("--tensor missing", "no tensor 'missing'"),
        ("--feedback product", "an output and an input"),
        ("--feedback product=c", "no such input"),
        ("-o model", "would be overwritten"),
    ],
)
def test_a_mistake_is_named_and_keeps_the_old_file(precompiled, capsys, flags, message):
    model, file = precompiled(models.difference_and_product())
    before = Path(file).read_bytes(), Path(model).read_bytes()
    assert main(["compile", model, "-o", file, *flags.split()]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert (Path(file).read_bytes(), Path(model).read_bytes()) == before


def test_compiling_needs_llvmlite(precompiled, no_llvm, capsys):
    model, file = precompiled(models.classifier())
    no_llvm()
    assert main(["compile", model, "-o", file]) == 1
    assert "pip install" in capsys.readouterr().err


def test_placeholder_shapes_need_a_shape(agrees, capsys):
    graph = GraphBuilder()
    x = graph.input(tensor((1, 1), signature=(1, -1)))
    model = graph.model(graph.operator("RESHAPE", [x, constant([2, -1])], tensor((2, 1))))
    Path("model").write_bytes(model)
    assert main(["compile", "model", "-o", "file"]) == 1 and "--shape" in capsys.readouterr().err
    assert agrees(model, "--shape 0=1,2:64", [[random_array((1, size))] for size in (2, 10, 64)])


def test_a_signature_that_cannot_run_is_left_out(agrees, capsys):
    graphs = [models.one_step(name, [tensor((2,))], [tensor((2,))]) for name in ("NEG", "FlexSave")]
    model = model_of(*graphs, signatures={"infer": 0, "save": 1})
    assert agrees(model, "", [[np.float32([1, 2])]], signature="infer")
    assert "signature 'save' is left out" in capsys.readouterr().err


def test_a_batch_for_a_model_with_state_is_refused(precompiled, capsys):
    model, file = precompiled(models.recurrent())
    assert main(["compile", model, "--shape", "0=1:4,2", "-o", file]) == 1
    assert "keeps state for one sample" in capsys.readouterr().err


def test_the_limit_on_memory_holds_where_it_runs(precompiled, monkeypatch):
    model, file = precompiled(convolutions())
    monkeypatch.setattr(qrt.limits, "arena_bytes", 1000)
    with pytest.raises(qrt.LimitError, match="arena bytes"):
        qrt.Executor(model, compiled=file).run(*random_inputs(convolutions()))
