"""A file that is damaged or for another model is an error. One that lacks a plan is one warning."""

import os
import pickle
import shlex
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qrt
from qrt import host
from qrt.bundle.file import open_precompiled
from qrt.bundle.target import Target, runnable
from qrt.cli import main
from qrt.format import load
from qrt.interpreter import Interpreter
from qrt.runtime.executor import plan_for
from tests.kit import constant, one_operator, tensor
from tests.kit.platforms import needs_posix
from tests.runtime import models

NEGATE, ABSOLUTE = (
    one_operator(name, [tensor((2, 3))], [tensor((2, 3))]) for name in ("NEG", "ABS")
)
X = np.float32([[1, -2, 3], [-4, 5, -6]])


def target_of(executor, x=X):
    return plan_for(executor, [x])[0].linked.bundle.target


def warnings_of(model, *inputs, **options):
    """Of making an Executor of NEGATE, and running it. It must give the right results."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        executor = qrt.Executor(model, **options)
        for x in inputs or [X]:
            assert_array_equal(executor.run(x)[0], -x)
    return [str(warning.message) for warning in caught]


def test_damage_anywhere_is_an_error(precompiled):
    model, file = precompiled(NEGATE)
    whole = Path(file).read_bytes()
    places = [*range(0, 130, 3), len(whole) // 2, len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in *flipped, b"", whole[:10], whole[:-1], whole + b"\0":
        Path("damaged").write_bytes(damaged)
        with pytest.raises(qrt.InputError, match="damaged"):
            qrt.Executor(model, compiled="damaged")


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("other.qrtc", "another model"),
        ("model", "no file of"),
        ("none", "no such file"),
        (".", "no such file"),
        (3, "must be the path"),
        (True, "must be the path"),
    ],
)
def test_the_wrong_file_is_an_error(precompiled, named, message):
    precompiled(ABSOLUTE, name="other")
    with pytest.raises(qrt.InputError, match=message):
        qrt.Executor(precompiled(NEGATE)[0], compiled=named)


def test_it_is_never_taken_for_a_model_nor_found_by_its_name(precompiled, no_llvm):
    model, file = precompiled(NEGATE)
    for source in file, Path(file).read_bytes():
        with pytest.raises(qrt.ModelError, match="--compiled"):
            qrt.Executor(source)
    no_llvm()
    assert target_of(qrt.Executor(model)) is None
    assert target_of(qrt.Executor(NEGATE, compiled=Path(file))) == Target.host()


def test_the_best_target_that_runs_is_taken(precompiled, monkeypatch):
    best, *_, worst = runnable()
    model, file = precompiled(
        NEGATE, *(f"--target={x}" for x in (worst.name, "haswell", "apple-m1", best.name))
    )
    assert target_of(qrt.Executor(model, compiled=file)) == best
    monkeypatch.setenv("QRT_ISA", worst.isa)
    assert target_of(qrt.Executor(model, compiled=file)) == worst


@pytest.mark.parametrize("has_llvm", [True, False])
@pytest.mark.parametrize("lack", ["release", "processor", "shape", "numerics", "model"])
def test_what_it_lacks_gives_one_warning_whose_way_out_works(
    precompiled, no_llvm, monkeypatch, lack, has_llvm
):
    foreign = "cortex-a72" if host.architecture() == "x86_64" else "haswell"
    with monkeypatch.context() as patch:
        if lack == "release":
            patch.setattr(qrt, "__version__", "0.0.1")
        model, file = precompiled(NEGATE, *["--target", foreign] * (lack == "processor"))
    monkeypatch.setenv(
        "QRT_COMPILED", precompiled(ABSOLUTE, name="other")[1] if lack == "model" else file
    )
    inputs = [X[:, :2], X[:1], X.T, X[:, :1]] if lack == "shape" else [X, X]
    options = {"numerics": "micro"} if lack == "numerics" else {}
    if not has_llvm:
        no_llvm()
    (message,) = warnings_of(model, *inputs, **options)
    assert lack in message and ("NumPy" in message) != has_llvm
    if has_llvm:
        precompiled(NEGATE, *message.partition("qrt compile MODEL")[2].split()[:-2])
        assert warnings_of(model, inputs[0], compiled=file, **options) == []


@needs_posix
def test_the_way_out_keeps_all_that_the_file_was_made_for(precompiled, monkeypatch):
    options = ["--target", "cortex-a72", "--target", "x86-64-v2", "--shape", "0=1,3"]
    with monkeypatch.context() as patch:
        patch.setattr(qrt, "__version__", "0.0.1")
        _, other = precompiled(models.accumulator(), name="other")
        model, file = precompiled(NEGATE, *options, name="my model")
    monkeypatch.setenv("QRT_COMPILED", other)
    assert warnings_of(model)[0].endswith("-o FILE")  # and not over another model's file
    monkeypatch.setenv("QRT_COMPILED", os.pathsep.join([other, file]))
    for x, numerics in (X, "default"), (X.T, "default"), (X, "micro"):
        (message,) = warnings_of(model, x, numerics=numerics)
        _, *command = shlex.split(message.partition("To remake it: ")[2])
        assert main([model if word == "MODEL" else word for word in command]) == 0
    assert warnings_of(model, X, X[:1], X.T) == warnings_of(model, numerics="micro") == []
    assert open_precompiled(file).targets(load(model)) == ["cortex-a72", "x86-64-v2"]


def test_the_environment_lists_files_for_several_models(precompiled, no_compiler, monkeypatch):
    made = [precompiled(content, name=f"m{n}") for n, content in enumerate([ABSOLUTE, NEGATE])]
    monkeypatch.setenv("QRT_COMPILED", os.pathsep.join([*(file for _, file in made), ""]))
    no_compiler()
    assert_array_equal(qrt.Executor(made[0][0]).run(X)[0], abs(X))
    assert warnings_of(made[1][0]) == []


def test_a_registered_operator_is_not_passed_over(precompiled, monkeypatch):
    from qrt.backend_cpu import registry, user_operators

    model, file = precompiled(ABSOLUTE)
    monkeypatch.setitem(registry.registrations(), "ABS", registry.registration("ABS"))
    try:
        qrt.register_operator("ABS", lambda _, x: -x)
        (message,) = warnings_of(model, compiled=file)
    finally:
        user_operators.user_operators.discard("ABS")
    assert "registered" in message


def test_a_pickle_keeps_the_file_and_opens_without_it(precompiled, no_llvm, monkeypatch):
    model, file = precompiled(models.accumulator())
    no_llvm()
    executor = qrt.Executor(model, compiled=file)
    executor.run(models.floats(10, 10))
    pickled, zeros = pickle.dumps(executor), models.floats(0, 0)
    assert target_of(pickle.loads(pickled), zeros) == Target.host()
    os.remove(file)
    with pytest.warns(RuntimeWarning, match="no such file"):
        assert_array_equal(pickle.loads(pickled).run(zeros)[0], [[11, 12]])


@needs_posix
def test_following_the_way_out_again_and_again_loses_no_plan(precompiled):
    content, options = models.difference_and_product(), ["--shape", "b=1,3", "--shape", "b=2,1"]
    runs = [
        [np.ones(shape, "f") for shape in both]
        for both in [((2, 3), (1, 3)), ((5, 3), (1, 1)), ((4, 4), (4, 4))]
    ]
    for inputs in runs[1:]:
        model, file = precompiled(content, *options)
        with pytest.warns(RuntimeWarning) as caught:
            qrt.Executor(model, compiled=file).run(*inputs)
        options = shlex.split(str(caught[0].message).partition("qrt compile MODEL")[2])[:-2]
    executor = qrt.Executor(model, compiled=precompiled(content, *options)[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [executor.run(*inputs)[0].shape for inputs in runs] == [(2, 3), (5, 3), (4, 4)]


def test_a_constant_that_is_set_is_not_passed_over(precompiled, monkeypatch):
    model, file = precompiled(
        one_operator("ADD", [tensor((2,)), constant([1.0, 2.0])], [tensor((2,))])
    )
    monkeypatch.setenv("QRT_COMPILED", file)
    interpreter = Interpreter(model)
    interpreter.allocate_tensors()
    interpreter.set_tensor(1, np.float32([5, 6]))
    with pytest.warns(RuntimeWarning, match="weights from before$"):
        interpreter.invoke()
    assert interpreter.get_tensor(2).tolist() == [5, 6]
