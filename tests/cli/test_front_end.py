"""`--front-end`, in every command that reads sound."""

import pytest
import soundfile

from tests.kit.signal import RATE, front_end, keyword_spotter, tone

FRONT_END = "--front-end", "front.tflite"


@pytest.fixture(autouse=True)
def files(folder, saved):
    saved(keyword_spotter())
    saved(front_end("float32"), "front.tflite")
    for channel in range(3):
        (folder / f"clips/{channel}").mkdir(parents=True)
        for seed in range(5):
            soundfile.write(f"clips/{channel}/{seed}.wav", tone(channel, seed=seed), RATE)


def best_class(qrt, model):
    return qrt("run", model, "clips/2/0.wav", *FRONT_END, "--json").json["predictions"][0][
        "classes"
    ][0]["index"]


def test_run_and_eval(qrt):
    assert best_class(qrt, "model.tflite") == 2
    assert "100.0" in qrt("eval", "model.tflite", "clips", *FRONT_END).out


def test_quantize_and_compare(qrt):
    made = qrt("quantize", "model.tflite", "clips", "-o", "int8.tflite", *FRONT_END)
    assert made.status == 0, made.err
    assert best_class(qrt, "int8.tflite") == 2
    compared = qrt("compare", "model.tflite", "int8.tflite", "clips", *FRONT_END)
    assert compared.status == 0, compared.err


def test_a_trained_model_still_asks_for_its_front_end(qrt):
    made = qrt(
        "train", "model.tflite", "clips", "-o", "new.tflite", *FRONT_END, "--sample-rate", RATE
    )
    assert made.status == 0, made.err
    assert best_class(qrt, "new.tflite") == 2
    for model in "model.tflite", "new.tflite":
        refused = qrt("run", model, "clips/2/0.wav")
        assert refused.status and "--front-end MODEL" in refused.err


def test_results_of_another_front_end_are_not_resumed(qrt):
    job = "run", "model.tflite", "clips/0", "-o", "results.jsonl", *FRONT_END
    assert qrt(*job).status == qrt(*job, "--resume").status == 0
    assert qrt(*job, "--resume", "--frame-hop", 0.01).status != 0
