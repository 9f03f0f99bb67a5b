import json
import shutil

from tests.kit import one_operator, tensor
from tests.kit.containers import externalized, litertlm_file, task_file


def c_source(model):
    return f"char m[] = {{{', '.join(map(str, model))}}};".encode()


def test_a_job_takes_external_weights_along(qrt, saved, folder):
    model, weights = externalized((folder / "models/digits_int8.tflite").read_bytes())
    container = saved(litertlm_file({"TF_LITE_AUX": model, "TF_LITE_AUX.weights": weights}))
    pictures = "models/digits_sample.png", shutil.copy("models/digits_sample.png", "again.png")
    lines = qrt("run", container, *pictures, "--no-jit").out.splitlines()
    classes = [json.loads(line)["predictions"][0]["classes"][0]["index"] for line in lines]
    assert classes == [3, 3]


def test_the_path_that_a_bundle_suggests_works(qrt, saved, folder):
    model = (folder / "models/digits_int8.tflite").read_bytes()
    bundle = saved(task_file({"a.tflite": model, "b.tflite": model}), "two.task")
    refusal = qrt("inspect", bundle)
    assert refusal.status == 1 and "a.tflite, b.tflite" in refusal.err
    assert "CONV_2D" in qrt("inspect", refusal.err.split()[-1]).out


def test_either_model_of_a_pair_may_be_in_a_container(qrt, saved, folder):
    model = (folder / "models/digits_int8.tflite").read_bytes()
    saved(task_file({"a.tflite": model, "b.tflite": model}), "two.task")
    saved(c_source(model), "m.cc")
    for second in "two.task/b.tflite", "m.cc":
        pair = "models/digits_float32.tflite", second
        report = qrt("compare", *pair, "models/digits_sample.png", "--no-jit", "--json").json
        assert report["same_top_class"] == 1


def test_an_output_never_replaces_the_file_that_holds_the_model(qrt, saved, folder):
    model = (folder / "models/digits_int8.tflite").read_bytes()
    saved(c_source(model), "m.h")
    finished = qrt("run", "m.h/m", "models/digits_sample.png", "-o", "m.h")
    assert finished.status == 1 and "would be overwritten" in finished.err


def test_inspect_names_the_accelerator_that_a_file_was_compiled_for(qrt, saved):
    model = one_operator("edgetpu-custom-op", [tensor((1,))], [tensor((1,))])
    assert "compiled for an Edge TPU" in qrt("inspect", saved(model)).err
