"""Long sounds, sequences of frames, and the C header that records them."""

import json
import pickle
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from qrt.io.files import File
from qrt.io.spool import Spool
from qrt.predict.loaded import LoadedModel, ModelOptions
from qrt.predict.run import ReportOptions, record_files
from tests.kit import constant, one_operator, tensor, variable


@pytest.fixture
def summing(saved):
    """Its output is the sum of all the pairs that it has been given."""
    weights = constant([[1.0, 1.0]]), constant([[1.0]]), constant([0.0])
    operands = [tensor((1, 2)), *weights, variable((1, 1))]
    return saved(one_operator("RNN", operands, [tensor((1, 1))]), "sum.tflite")


@pytest.fixture
def recording(folder):
    """One second at 10 Hz, in which sample n is n / 16."""
    pytest.importorskip("soundfile").write("a.wav", np.arange(10) / 16, 10)
    return "a.wav"


@pytest.fixture
def echo(saved):
    return saved(one_operator("ABS", [tensor((1, 4))], [tensor((1, 4))]))


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_line_for_each_window_with_its_time(qrt, echo, recording):
    finished = qrt("run", echo, recording, "--hop=0.35", "--top=1", "-o", "y.npy")
    assert [line.split() for line in finished.out.splitlines()[1:]] == [
        ["0.000", "0.400", "0.188", "class", "3"],
        ["0.400", "0.800", "0.438", "class", "3"],
        ["0.800", "1.000", "0.562", "class", "1"],
    ]
    assert (16 * np.load("y.npy")).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 0]]
    records = lines(qrt("run", echo, recording, "--hop=0.3", "--json").out)
    assert [(x["start"], x["end"]) for x in records] == [(0, 0.4), (0.3, 0.7), (0.6, 1)]


def test_a_sound_whose_lines_were_cut_short_runs_again(qrt, echo, recording):
    shutil.copy(recording, "b.wav")
    job = "run", echo, recording, "b.wav", "-o", "r.jsonl", "--no-jit"
    qrt(*job)
    whole = Path("r.jsonl").read_text()
    assert [record["step"] for record in lines(whole)] == [0, 1, 2] * 2
    Path("r.jsonl").write_text("".join(whole.splitlines(True)[:5]))
    assert "1 done, 1 done earlier" in qrt(*job, "--resume").err
    assert Path("r.jsonl").read_text() == whole
    assert "no result of this model" in qrt(*job, "--resume", "--hop=0.1").err


def peak_bytes(call):
    call()  # so that imports do not count
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_results_of_a_long_sound_take_bounded_memory(qrt, saved):
    sound, window = np.zeros(2**20, np.float32), tensor((1, 2**14))
    pytest.importorskip("soundfile").write("long.wav", sound, 8000)
    path = saved(one_operator("ABS", [window], [window]))
    assert peak_bytes(lambda: qrt("run", path, "long.wav", "--no-jit", "-o", "y.npy")) < 2**21
    assert np.load("y.npy").nbytes == sound.nbytes == 2**22
    job = LoadedModel(path, ModelOptions(jit=False)), [(0, File(Path("long.wav")))]
    assert peak_bytes(lambda: record_files(*job, ReportOptions(all_values=True))) < 2**21


def test_a_cluster_can_send_the_lines_of_a_sound():
    assert list(pickle.loads(pickle.dumps(Spool(range(3))))) == [0, 1, 2]


@pytest.mark.parametrize("shape", [(6,), (3, 2), (3, 1, 2), (1, 3, 2)])
def test_a_model_with_state_takes_frames_in_order(qrt, summing, shape):
    np.save("x.npy", np.arange(6.0).reshape(shape))
    records = lines(qrt("run", summing, "x.npy", "--json").out)
    assert [(x["step"], x["outputs"][0]["max"]) for x in records] == [(0, 1), (1, 6), (2, 15)]


def test_state_runs_through_a_sound_and_spare_values_are_refused(qrt, summing, recording):
    assert "--sample-rate 10 keeps" in qrt("run", summing, recording).err
    command = "run", summing, recording, "--sample-rate=10"
    assert qrt(*command).out.split()[-1] == f"{45 / 16:.4g}"
    assert qrt(*command, "--hop=0.2").out == qrt(*command).out
    for hop in "0.1", "0.4":
        refused = qrt(*command, "--hop", hop)
        assert (refused.status, refused.out) == (1, "") and "drop --hop" in refused.err
    np.save("x.npy", np.ones(5))
    finished = qrt("run", summing, "x.npy")
    assert (finished.status, finished.out) == (1, "")
    assert "cut it to 4 values, or pad it to 6" in finished.err


def test_compare_checks_every_window_and_every_frame(qrt, echo, summing, recording):
    pytest.importorskip("ai_edge_litert")
    np.save("x.npy", np.ones((4, 2)))
    assert qrt("compare", echo, recording, "--no-jit", "--json").json["runs"] == 3
    assert qrt("compare", summing, "x.npy", "--no-jit", "--json").json["runs"] == 4


def compiled_output(body):
    """What a C program that includes golden.h writes."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    includes = '#include <stdio.h>\n#include "golden.h"\n#include "golden.h"\n'
    write = "#define WRITE(x) fwrite(x, sizeof x, 1, stdout)\n"
    Path("main.c").write_text(f"{includes}{write}int main(void) {{ {body} return 0; }}\n")
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *strict, "main.c", "-o", "main"], check=True)
    return subprocess.run(["./main"], check=True, capture_output=True).stdout


@pytest.mark.parametrize(
    "x",
    [
        np.float32([[1 / 3, -0.0, 1e-45], [np.inf, -np.inf, 16777216]]),
        np.int8([[-128, 0, 127]]),
        np.int32([[-(2**31), 0, 2**31 - 1]]),
        np.int64([[-(2**63), 0, 2**63 - 1]]),
    ],
    ids=lambda x: x.dtype.name,
)
def test_a_c_header_compiles_to_the_exact_bytes(qrt, saved, x):
    odd = tensor((1, 3), x.dtype, name="a */ b /* ??/\n")
    model = one_operator("REVERSE_V2", [odd, constant([1])], [tensor((1, 3), x.dtype)])
    np.save("x.npy", x)
    assert qrt("run", saved(model), "x.npy", "-o", "golden.h", "--json").json["runs"] == len(x)
    written = compiled_output("WRITE(golden_input_0); WRITE(golden_output_0);")
    assert written == x.tobytes() + x[:, ::-1].tobytes()


def test_a_c_header_says_where_state_starts_afresh(qrt, summing):
    np.save("x.npy", np.ones((2, 2)))
    qrt("run", summing, "x.npy", "x.npy", "-o", "golden.h")
    written = compiled_output("WRITE(golden_resets); WRITE(golden_output_0);")
    assert written == bytes([1, 0, 1, 0]) + np.float32([2, 4, 2, 4]).tobytes()


def test_a_c_header_has_the_quantization(qrt):
    qrt("run", "models/digits_int8.tflite", "models/digits_sample.png", "-o", "golden.h")
    real = "(golden_output_0[0][3] - GOLDEN_OUTPUT_0_ZERO_POINT) * GOLDEN_OUTPUT_0_SCALE"
    assert compiled_output(f'printf("%d %.2f", GOLDEN_OUTPUT_0_SIZE, {real});') == b"10 1.00"
