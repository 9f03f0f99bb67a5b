"""The gated delta rule: against its matrix form, and natively against NumPy."""

import numpy as np
import pytest

import qrt
from tests.compiler.harness import assert_native, assert_native_on, kinds_of_steps
from tests.kit import GraphBuilder, assert_same, model_of, tensor

NAMES = "queries", "keys", "values", "rates", "log_decays", "state"


def operands(tokens, key_heads=2, heads=4, key_size=8, value_size=20, batch=1):
    normal, gates = np.random.default_rng(0).normal, (batch, heads, tokens)
    queries, keys = normal(size=(2, batch, key_heads, tokens, key_size)) / np.sqrt(key_size)
    values, state = (normal(size=(batch, heads, n, value_size)) for n in (tokens, key_size))
    rates, log_decays = 1 / (1 + np.exp(normal(size=gates))), -np.exp(normal(size=gates))
    return [np.float32(x) for x in (queries, keys, values, rates, log_decays, state)]


def model_for(arrays, free_tokens=False):
    graph, inputs = GraphBuilder(), []
    for name, x in zip(NAMES, arrays):
        signature = (*x.shape[:2], -1, *x.shape[3:]) if free_tokens and name != "state" else None
        inputs.append(tensor(x.shape, name=name, signature=signature))
    results = [tensor(arrays[2].shape, name="outputs"), tensor(arrays[5].shape, name="updated")]
    return model_of(graph.build(*graph.operator("gated_delta_update", inputs, results, mode=0)))


def test_it_is_the_papers_recurrence():
    """S' = decay (I - rate k k^T) S + rate k v^T, with two heads for each head of keys."""
    arrays = operands(tokens=5)
    queries, keys, values, rates, log_decays, state = (np.float64(x[0]) for x in arrays)
    outputs = np.empty(values.shape)
    for head, token in np.ndindex(rates.shape):
        key, rate = keys[head // 2, token], rates[head, token]
        kept = np.exp(log_decays[head, token]) * (np.eye(len(key)) - rate * np.outer(key, key))
        state[head] = kept @ state[head] + rate * np.outer(key, values[head, token])
        outputs[head, token] = queries[head // 2, token] @ state[head]
    for got, want in zip(qrt.Executor(model_for(arrays), jit=False).run(*arrays), (outputs, state)):
        assert_same(got, np.float32(want[None]), 1e-5)


@pytest.mark.parametrize(
    ("position", "shape", "message"),
    [(0, (1, 3, 5, 8), "4 heads cannot share 3"), (5, (1, 4, 20, 8), "input 5 must have shape")],
)
def test_operands_that_do_not_fit_are_refused(position, shape, message):
    arrays = operands(tokens=5)
    arrays[position] = np.zeros(shape, np.float32)
    with pytest.raises(qrt.ModelError, match=message):
        qrt.Executor(model_for(arrays)).run(*arrays)


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize(("key_size", "value_size"), [(128, 128), (5, 67), (16, 40)])
def test_native(key_size, value_size):
    arrays = operands(3, key_size=key_size, value_size=value_size, batch=2)
    assert_native(model_for(arrays), *arrays)


def test_a_changing_number_of_tokens():
    assert_native_on(model_for(operands(2), True), [operands(n) for n in (2, 3, 7, 1, 5)])


def test_tokens_one_by_one_give_the_same_bits_as_all_at_once():
    *sequences, state = arrays = operands(tokens=6, key_size=32, value_size=128)
    outputs, final = qrt.Executor(model_for(arrays)).run(*arrays)
    one = qrt.Executor(model_for(operands(tokens=1, key_size=32, value_size=128)))
    for token in range(6):
        output, state = one.run(*(x[:, :, [token]] for x in sequences), state)
        np.testing.assert_array_equal(output, outputs[:, :, [token]])
    np.testing.assert_array_equal(state, final)


@pytest.mark.usefixtures("isa")
def test_a_state_that_is_fed_back_is_not_copied():
    arrays = operands(tokens=1)
    kinds = kinds_of_steps(model_for(arrays), *arrays[:5], feedback={"updated": "state"})
    assert kinds == ["Map", "gated_delta"]
