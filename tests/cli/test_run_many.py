import hashlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from qrt.io.sources import find_sources
from qrt.predict.job import Job, run_job
from qrt.predict.loaded import LoadedModel
from tests.kit import constant, one_operator, tensor, variable

DEMO, SAMPLE = "models/digits_int8.tflite", "models/digits_sample.png"
GOOD = [str(Path("photos", name)) for name in ("a.png", "b=1.PNG", "inner/c.png")]
BAD = str(Path("photos/bad.png"))
JOB = "run", DEMO, "photos", "-o", "results.jsonl"


@pytest.fixture(autouse=True)
def photos(folder):
    Path("photos/inner").mkdir(parents=True)
    for name in (*GOOD, "photos/._a.png", "photos/notes.doc"):
        shutil.copy(SAMPLE, name)
    Path(BAD).write_bytes(Path(SAMPLE).read_bytes()[:200])


def verdicts(text):
    records = map(json.loads, text.splitlines())
    return sorted(
        (r["input"], "error" if "error" in r else r["predictions"][0]["classes"][0]["label"])
        for r in records
    )


EXPECTED = sorted([(BAD, "error"), *((name, "three") for name in GOOD)])


def test_a_bad_file_is_reported_and_skipped(qrt):
    finished = qrt("run", DEMO, "photos", "absent.png")
    assert verdicts(finished.out) == [("absent.png", "error"), *EXPECTED]
    assert f"skipped {BAD}: the picture is damaged" in finished.err
    assert (finished.status, finished.err.splitlines()[-1]) == (1, "qrt: 3 done, 2 failed")


def test_resuming_runs_what_is_missing_failed_or_cut_short(qrt):
    qrt(*JOB)
    results = Path("results.jsonl")
    lines = {json.loads(line)["input"]: line for line in results.read_text().splitlines(True)}
    results.write_text(lines[GOOD[0]] + lines[BAD] + lines[GOOD[1]][:50])
    Path(GOOD[0]).write_bytes(b"would fail if it ran again")
    shutil.copy(SAMPLE, BAD)
    finished = qrt(*JOB, "--resume", "--no-jit")
    assert (finished.status, finished.err.splitlines()[-1]) == (0, "qrt: 3 done, 1 done earlier")
    assert verdicts(results.read_text()) == [(name, "three") for name, _ in EXPECTED]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "add --resume"),
        (None, ["--resume", "--top=1"], "is no result of this model with these options"),
        ('{"mine": 1}\n', ["--resume"], "line 1 is no result"),
        ("a note of mine", ["--resume"], "line 1 is no result"),
    ],
)
def test_earlier_results_are_never_lost_or_mixed(qrt, content, options, message):
    results = Path("results.jsonl")
    results.write_text(content) if content else qrt(*JOB)
    before = results.read_bytes()
    assert message in qrt(*JOB, *options).err
    assert results.read_bytes() == before


def test_a_job_says_once_what_it_guessed_and_what_it_left_out(qrt, saved):
    model = saved(one_operator("ABS", [tensor((1, 2, 2, 3))], [tensor((1, 2, 2, 3))]))
    told = qrt("run", model, "photos").err
    assert told.count("(pixel - 127.5) / 127.5 from qrt's default") == 1
    assert "warning: left out: 1 .doc" in told


def test_a_pattern_that_the_shell_left_is_expanded(qrt):
    assert verdicts(qrt("run", DEMO, "photos/*a*.png").out) == [(GOOD[0], "three"), (BAD, "error")]


def test_whatever_one_file_raises_the_job_goes_on():
    def task(model, files):
        return {"inverse": 1 / (files[0][1].path.name != "a.png")}

    model = LoadedModel(Path(DEMO))
    results = run_job(Job(model, task), find_sources(["photos"], model.inputs))
    errors = [record.get("error") for _, record in results]
    assert sorted(errors, key=bool) == [None] * 3 + ["ZeroDivisionError: division by zero"]


def test_resuming_knows_a_folder_by_any_spelling(qrt, folder, monkeypatch):
    Path(BAD).unlink()
    qrt(*JOB)
    before = Path("results.jsonl").read_text()
    monkeypatch.chdir("photos")
    for spelling in (".", folder / "photos", "inner/.."):
        finished = qrt("run", folder / DEMO, spelling, "-o", "../results.jsonl", "--resume")
        assert "0 done, 3 done earlier" in finished.err
    assert Path("../results.jsonl").read_text() == before


def test_resuming_refuses_a_named_input_that_changed(qrt, saved):
    model = saved(one_operator("ADD", [tensor((2,)), tensor((2,), name="bias")], [tensor((2,))]))
    for name in ("x.csv", "b.csv", "same.csv"):
        Path(name).write_text("1 2")
    job = "run", model, "x.csv", "-o", "r.jsonl", "--resume"
    assert qrt(*job, "bias=b.csv").status == 0
    assert "1 done earlier" in qrt(*job, "bias=same.csv").err
    Path("b.csv").write_text("3 4")
    assert "other content for NAME=FILE" in qrt(*job, "bias=b.csv").err


def test_lines_of_the_first_release_resume(qrt):
    settings = (
        "('tflite', None, InputOptions(mean=None, std=None, sample_rate=None, stored=False), "
        "ReportOptions(labels=None, top=5, threshold=0.3, all_values=False))"
    )
    job = hashlib.sha256(Path(DEMO).read_bytes() + settings.encode()).hexdigest()[:12]
    Path("results.jsonl").write_text(json.dumps({"job": job, "input": GOOD[0]}) + "\n")
    assert "2 done, 1 failed, 1 done earlier" in qrt(*JOB, "--resume").err


def test_inputs_are_read_only_as_workers_come_free():
    model = LoadedModel(Path(DEMO))
    sources = iter(find_sources([SAMPLE], model.inputs) * 5000)
    records = run_job(Job(model, lambda *_: {}), sources)
    assert next(records)[1]["input"] == str(Path(SAMPLE))
    records.close()
    assert len(list(sources)) > 4000


def test_state_does_not_leak_from_file_to_file(qrt):
    operands = [
        tensor((1, 1)),
        constant([[1.0]]),
        constant([[1.0]]),
        constant([0.0]),
        variable((1, 1)),
    ]
    Path("sum.tflite").write_bytes(one_operator("RNN", operands, [tensor((1, 1))]))
    np.save("x.npy", [[2.0]])
    lines = qrt("run", "sum.tflite", *["x.npy"] * 200).out.splitlines()
    assert [json.loads(line)["outputs"][0]["max"] for line in lines] == [2] * 200


def test_a_dask_cluster_gives_the_same_lines(qrt, pytestconfig):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        host="127.0.0.1",
        n_workers=1,
        threads_per_worker=2,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        env={"PYTHONPATH": str(pytestconfig.rootpath)},
    ) as cluster:
        finished = qrt("run", DEMO, "photos", "--scheduler", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > len(EXPECTED)
        np.savez("data.npz", x=np.zeros((2, 8, 8)), y=[0, 1])
        scored = qrt("eval", DEMO, "data.npz", "--json", "--scheduler", cluster.scheduler_address)
    assert scored.json == qrt("eval", DEMO, "data.npz", "--json").json
    assert finished.status == 1
    assert sorted(finished.out.splitlines()) == sorted(qrt("run", DEMO, "photos").out.splitlines())


def test_a_cluster_without_dask_says_what_to_install(qrt, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install distributed" in qrt("run", DEMO, "photos", "--scheduler", "unused").err


def test_a_malformed_address_is_named(qrt):
    pytest.importorskip("distributed")
    finished = qrt("run", DEMO, "photos", "--scheduler", "127.0.0.1:port")
    assert "cannot reach a Dask scheduler at 127.0.0.1:port" in finished.err


@pytest.mark.parametrize(
    ("option", "message"),
    [("--labels=two.txt", "has 10 classes, but two.txt has 2"), ("--decoder=ssd", "cannot read")],
)
def test_options_that_suit_no_file_stop_the_job_once(qrt, option, message):
    Path(BAD).unlink()
    Path("two.txt").write_text("cat\ndog")
    finished = qrt(*JOB, option)
    assert (finished.status, finished.err.count(message)) == (1, 1)
    assert qrt(*JOB).status == 0  # no line is left that would need --resume
