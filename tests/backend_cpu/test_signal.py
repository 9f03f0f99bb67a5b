"""The `Signal*` operators against TFLite Micro, in NumPy and as native code."""

import pickle

import numpy as np
import pytest

import qrt
from qrt.format import load
from tests.kit import one_operator, signal, tensor
from tests.kit.micro import micro_outputs


def wide_inputs(model, seed):
    """Integers of every magnitude that their type holds. In one run of three, most are huge."""
    graph, rng, arrays = load(model).graphs[0], np.random.default_rng(seed), []
    for x in (graph.tensors[at] for at in graph.inputs):
        if x.type == "float32":
            arrays.append(rng.standard_normal(x.shape, np.float32))
            continue
        limits = np.iinfo(x.dtype)
        values = rng.integers(limits.min, limits.max, x.shape, x.dtype, endpoint=True)
        arrays.append(values >> rng.integers(0, limits.bits if seed % 3 else 1, x.shape, x.dtype))
    return arrays


def assert_as_micro(model, runs=6):
    """Bit for bit, floats too. Where a flag says that a result is not valid, Micro's is unset."""
    runs = [wide_inputs(model, seed) for seed in range(runs)] if isinstance(runs, int) else runs
    expected = micro_outputs(model, runs)
    for jit in (False, True):
        executor = qrt.Executor(model, jit=jit)
        for inputs, want in zip(runs, expected):
            got, first = executor.run(*inputs), int(want[-1].dtype == bool and not want[-1])
            for x, y in zip(got[first:], want[first:], strict=True):
                np.testing.assert_array_equal(x, y, strict=True)


@pytest.mark.parametrize("type", ["int16", "int32", "float32"])
@pytest.mark.parametrize("length", [4, 120, 512])
def test_transforms_round_as_kissfft(type, length):
    assert_as_micro(signal.rfft(type, length, (2, length - 1)))
    assert_as_micro(signal.irfft(type, length))


MODELS = {
    "window": signal.window,
    "window that saturates": lambda: signal.window((96,), size=32, shift=0),
    "energy": lambda: signal.energy(0, 21),
    "filter bank": signal.filter_bank,
    "subtraction": signal.subtraction,
    "subtraction that clamps": lambda: signal.subtraction(clamping=True, smoothing_bits=0),
    "pcan": lambda: signal.pcan(999),
    "pcan with a long shift": lambda: signal.pcan(999, shift=33),
    "log": lambda: signal.log(9999),
    "log that saturates": lambda: signal.log(9999, shift=0, scale=2000),
    "delay": signal.delay,
    "short delay": lambda: signal.delay((8,), 3),
    "no delay": lambda: signal.delay((8,), 0),
    "framer": signal.framer,
    "prefilled framer": lambda: signal.framer(prefill=True),
    "slow framer": lambda: signal.framer((3,), size=13, step=3),
    "framer with gaps": lambda: signal.framer(size=3),
    "stacker": signal.stacker,
    "stacker without overlap": lambda: signal.stacker(left=1, right=2, step=4),
    "stacker without context": lambda: signal.stacker(left=0, right=0, step=1),
    "int16 overlap": lambda: signal.overlap_add("int16"),
    "float overlap": lambda: signal.overlap_add("float32"),
    "no overlap": lambda: signal.overlap_add("int16", (2, 4)),
    "front end": signal.front_end,
}


@pytest.mark.parametrize("name", MODELS)
def test_runs_in_a_row(name):
    assert_as_micro(MODELS[name](), runs=12)


def test_square_roots_round_to_nearest_and_saturate():
    roots = [0, 1, 2, 2**16 - 1, 2**16, 94906267, 3037000499, 2**32 - 1]
    near = [n * n + step for n in roots for step in (-1, 0, 1, n, n + 1, 2 * n) if n + step >= 0]
    near = np.array([x for x in near if x < 2**64], np.uint64)
    model = signal.square_root(len(near))
    runs = [[wide_inputs(model, n)[0], np.array(n, np.int32)] for n in range(15)]
    assert_as_micro(model, [[near, np.array(0, np.int32)], *runs])


def test_auto_scale_with_silence_and_with_the_lowest_sample():
    choices, rng = [-32768, -9000, -300, -20, -1, 0, 5, 700, 16384], np.random.default_rng(0)
    frames = [np.zeros(5), *rng.choice(choices, (400, 5))]
    assert_as_micro(signal.auto_scale(5), [[frame.astype(np.int16)] for frame in frames])


@pytest.mark.parametrize("jit", [False, True])
def test_energy_is_zero_outside_its_bins(jit):
    (got,) = qrt.Executor(signal.energy(1, 3, bins=4), jit=jit).run(np.arange(8, dtype=np.int16))
    assert got.tolist() == [0, 2**2 + 3**2, 4**2 + 5**2, 0]


@pytest.mark.parametrize("name", ["subtraction", "delay", "framer", "stacker", "int16 overlap"])
def test_state_is_saved_pickled_and_reset(name):
    model = MODELS[name]()
    executor, runs = qrt.Executor(model), [wide_inputs(model, seed) for seed in range(2)]

    def results(executor, run):
        return [x.tolist() for x in executor.run(*runs[run])]

    first = results(executor, 0)
    copy, loaded = pickle.loads(pickle.dumps(executor)), qrt.Executor(model)
    loaded.load_state(executor.save_state())
    second = results(executor, 1)
    assert results(copy, 1) == results(loaded, 1) == second != results(qrt.Executor(model), 1)
    executor.reset_state()
    assert results(executor, 0) == first


def _mistyped():
    return one_operator(
        "SignalRfft", [tensor((8,))], tensor((10,)), fft_length=8, **signal.stated("int16")
    )


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: signal.window(size=5), "whole frames of 5"),
        (lambda: signal.window(shift=32), "shift must be from 0 to 31"),
        (lambda: signal.rfft("int16", 16), "20 samples are more than fft_length"),
        (lambda: signal.rfft("int16", 28), "fft_length of 28"),
        (lambda: signal.irfft("int16", 25), "fft_length of 25"),
        (_mistyped, "option T says int16"),
        (lambda: signal.energy(end=22), "end_index must be from 0 to 21"),
        (lambda: signal.filter_bank(bins=20), "band 3 reaches past the 20 bins"),
        (lambda: signal.filter_bank((0, 0), (0, 0), bins=0), "has no bins"),
        (lambda: signal.delay(length=2**24), "delay_length must be from 0"),
        (lambda: signal.filter_bank(starts=(0, -1, 3, 9)), "band 1 lies outside"),
        (lambda: signal.subtraction(num_channels=3), "num_channels is 3"),
        (lambda: signal.pcan(entries=124), "needs 125 values"),
        (lambda: signal.delay(length="long"), "delay_length must be a number"),
        (lambda: signal.framer(step=3), "no multiple of frame_step"),
        (lambda: signal.framer(size=3, prefill=True), "frame_size must be from 4"),
        (lambda: signal.stacker(step=5), "stacker_step must be from 1 to 4"),
        (lambda: signal.overlap_add("int16", step=12), "frame_step must be from 1 to 11"),
    ],
)
def test_what_micro_would_misread_is_refused(make, problem):
    model = make()
    with pytest.raises(qrt.Error, match=problem):
        qrt.Executor(model).run(*wide_inputs(model, 0))
