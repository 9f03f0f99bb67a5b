"""An exported model does in a C program what the Executor does."""

from dataclasses import replace

import numpy as np
import pytest

import qrt
from qrt.bundle.target import EXPORTED, Target
from qrt.deploy import shapes
from qrt.deploy.export import Choices, export
from qrt.deploy.header import fault_text
from qrt.graph.extents import capacity
from tests.compiler.networks import Network
from tests.kit import GraphBuilder, constant, one_operator, tensor
from tests.kit.firmware import RESET, Firmware, assert_exports
from tests.runtime import models
from tests.runtime.models import floats

pytest.importorskip("llvmlite")
on_each_kind = pytest.mark.parametrize("target", ["x86-64-v2", "cortex-m4"])


def exported(model, name="net", **choices):
    return export(model, Target.named("cortex-m4", EXPORTED), name, Choices(**choices))


@on_each_kind
def test_several_inputs_and_outputs(target):
    assert_exports(models.difference_and_product(), target)


@on_each_kind
def test_outputs_that_are_an_input_a_constant_and_each_other(target):
    graph = GraphBuilder()
    x, _unread = graph.input(tensor((2, 3))), graph.input(tensor((5,)))
    y = graph.operator("NEG", [x], tensor((2, 3)))
    folded = graph.operator("NEG", [constant([1.0, 2.0])], tensor((2,)))
    flat = graph.operator("RESHAPE", [y, constant([6])], tensor((6,)))
    assert_exports(graph.model(x, y, folded, flat), target)


@on_each_kind
def test_state_carries_over_until_a_reset(target):
    x, y = ([floats(*values)] for values in [(1, 2), (-3, 5)])
    assert_exports(models.accumulator(), target, runs=[x, y, RESET, y, x], signature="add")


@on_each_kind
def test_variable_tensors_start_as_they_do_in_the_executor(target):
    assert_exports(models.recurrent(), target)


def test_fed_back_tensors_become_state():
    graph = GraphBuilder()
    x, total = (graph.input(tensor((1, 2), name=name)) for name in ("x", "total"))
    summed = graph.operator("ADD", [x, total], tensor((1, 2), name="summed"))
    model = graph.model(graph.operator("NEG", [summed], tensor((1, 2))), summed)
    assert len(assert_exports(model, "cortex-m4", feedback={"summed": "total"}).inputs) == 1


@on_each_kind
def test_loops(target):
    runs = [[np.array(n, np.int32), floats(1, -2)] for n in (3, 0, 1)]
    assert_exports(models.counted_loop(models.doubled), target, runs=runs)


@on_each_kind
def test_an_output_that_grows_has_a_capacity(target):
    model = models.counted_loop(models.grown)
    assert_exports(model, target, runs=[[np.array(n, np.int32), floats(1, 2)] for n in (3, 0)])
    firmware = Firmware(model, target)
    (rows, _) = firmware.code.outputs[-1].shape
    too_many = [np.array(capacity(rows), np.int32), floats(1, 2)]
    (run,) = firmware.run(too_many)
    assert "--capacity-scale" in fault_text(firmware.code.faults[run.status - 1])
    assert_exports(model, target, *too_many, capacity_scale=2)


@on_each_kind
def test_a_bad_index_is_a_fault_and_the_next_run_is_right(target):
    table = constant(np.arange(12, dtype=np.float32).reshape(4, 3))
    model = one_operator("GATHER", [table, tensor((2,), "int32")], [tensor((2, 3))])
    runs = [[np.array(x, np.int32)] for x in ([1, 4], [3, 0], [-1, 0], [2**31 - 1, 0], [0, 0])]
    assert "/* 1: operator 0, GATHER" in assert_exports(model, target, runs=runs).header


def test_a_program_that_leaves_the_fpu_off_does_not_compile():
    with pytest.raises(AssertionError, match="uses the FPU"):
        assert_exports(models.difference_and_product(), "cortex-m4", flags=["-mfloat-abi=soft"])


def test_an_inner_tensor_in_place_of_the_outputs():
    assert_exports(models.classifier(), "cortex-m4", outputs=["hidden"])


def test_microcontrollers_get_the_numerics_of_micro():
    net = Network("int8")
    model = net.model(net.elementwise("ABS", net.input(4)))
    by_target = {x.name: export(model, x, "net", Choices()).numerics for x in EXPORTED}
    assert {name for name, numerics in by_target.items() if numerics == "micro"} == {
        name for name in by_target if name.startswith(("cortex-m", "rv32"))
    }
    assert exported(model, numerics="litert").numerics == "litert"


def test_shapes():
    free = replace(tensor((1, 1), name="x"), shape_signature=(1, -1))
    model = one_operator("NEG", [free], [tensor((1, 1))])
    assert "only [1, 1] is covered" in exported(model).notes[0]
    resized = exported(model, shapes=[shapes.parse("x=1,7")])
    assert "#define NET_OUTPUT_0_SHAPE {1, 7}" in resized.header and not resized.notes
    for given, problem in [
        (["x=1,1:7"], "has a range"),
        (["x=1,2", "x=1,3"], "one --shape for each input"),
        (["y=1,2"], "no input has that name"),
    ]:
        with pytest.raises(qrt.InputError, match=problem):
            exported(model, shapes=[*map(shapes.parse, given)])


def test_operators_with_no_native_code_are_named():
    graph = GraphBuilder()
    x = graph.operator("NEG", [graph.input(tensor((4,)))], tensor((4,)))
    model = graph.model(graph.operator("BITCAST", [x], tensor((4,), "int32")))
    with pytest.raises(qrt.UnsupportedError, match=r"no native code for operator 1, BITCAST"):
        exported(model)
    assert_exports(model, "cortex-m4", outputs=[x])  # as the message advises


def test_a_custom_operator_is_named_and_the_part_before_it_exports():
    graph = GraphBuilder()
    x, total = (graph.input(tensor((1, 2), name=name)) for name in ("x", "total"))
    summed = graph.operator("ADD", [x, total], tensor((1, 2), name="summed"))
    negated = graph.operator("NEG", [summed], tensor((1, 2), name="negated"))
    model = graph.model(graph.operator("Mine", [negated], tensor((1, 2))), summed)
    with pytest.raises(qrt.UnsupportedError, match=r"no native code for Mine\(float32\).*--tensor"):
        exported(model)
    firmware = Firmware(model, "cortex-m4", outputs=["negated"], feedback={"summed": "total"})
    runs = firmware.run(*[[np.float32([[1, 2]])]] * 2)
    assert [run.outputs[0].tolist() for run in runs] == [[[-1, -2]], [[-2, -4]]]


def test_a_refusal_points_to_free_sizes_that_were_not_given():
    free = replace(tensor((1, 1), name="x"), shape_signature=(1, -1))
    model = one_operator("BITCAST", [free], [tensor((1, 1), "int32")])
    with pytest.raises(qrt.UnsupportedError, match=r"BITCAST.* with no --shape"):
        exported(model)


def test_other_signatures_are_pointed_out():
    assert "--signature chooses one of add" in exported(models.accumulator()).notes[0]
    assert not exported(models.accumulator(), signature="add").notes


@pytest.mark.parametrize("type", ["int4", "bfloat16", "complex64"])
def test_types_that_c_lacks_are_laid_out_as_the_executors_arrays(type):
    model = one_operator("CAST", [tensor((4,), type)], [tensor((4,))])
    values = np.array([1, -8, 7, 0], tensor((4,), type).dtype)
    assert_exports(model, "cortex-m4", values)


@pytest.mark.parametrize("type", ["string", "float16"])
def test_strings_and_halves_are_refused(type):
    graph = GraphBuilder()
    with pytest.raises(qrt.UnsupportedError, match=r"strings|C has no type"):
        exported(graph.model(graph.input(tensor((2,), type))))


@pytest.mark.parametrize("name", ["", "1st", "my-net", "a/b", "_net", "né", "net\n"])
def test_a_name_must_suit_c(name):
    with pytest.raises(qrt.InputError, match="C identifier"):
        exported(models.classifier(), name)


def test_the_same_arguments_give_the_same_files():
    first, second = (exported(models.classifier()) for _ in range(2))
    assert (first.code.content, first.header) == (second.code.content, second.header)
