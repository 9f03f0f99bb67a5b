import pytest


def test_clearing_removes_only_what_qrt_cached(qrt, folder, monkeypatch):
    pytest.importorskip("llvmlite")
    monkeypatch.setenv("QRT_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr("qrt.bundle.keys.code_key", lambda: "of no Image in memory")
    assert qrt("run").status == 0
    (folder / "cache/notes.txt").write_text("mine")
    assert qrt("cache", "--json").json["bytes"] > 10_000
    assert qrt("cache", "--clear", "--json").json["files"] == 0
    assert [path.name for path in (folder / "cache").iterdir()] == ["notes.txt"]
