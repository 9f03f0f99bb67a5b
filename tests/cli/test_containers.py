import json
import shutil

from tests.kit.containers import externalized, litertlm_file, task_file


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
