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
    assert finished.status == 1
    assert sorted(finished.out.splitlines()) == sorted(qrt("run", DEMO, "photos").out.splitlines())


def test_a_cluster_without_dask_says_what_to_install(qrt, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "`dask` extra" in qrt("run", DEMO, "photos", "--scheduler", "unused").err


def test_a_malformed_address_is_named(qrt):
    pytest.importorskip("distributed")
    finished = qrt("run", DEMO, "photos", "--scheduler", "127.0.0.1:port")
    assert "cannot reach a Dask scheduler at 127.0.0.1:port" in finished.err
