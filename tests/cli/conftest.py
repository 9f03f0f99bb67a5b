import json
import shutil
from dataclasses import dataclass

import pytest

from qrt.cli import main


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def folder(tmp_path, monkeypatch, pytestconfig):
    """The working folder, which has a copy of models/."""
    shutil.copytree(pytestconfig.rootpath / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def saved(folder):
    """Writes a model's bytes to the working folder, and returns the file's name."""

    def save(content, name="model.tflite"):
        (folder / name).write_bytes(content)
        return name

    return save


@pytest.fixture
def no_peer(monkeypatch):
    monkeypatch.setattr("qrt.diagnose.peer.PACKAGES", {"litert": "a_peer_that_is_not_installed"})


@pytest.fixture
def qrt(folder, capsys):
    """Runs the command in this process: `qrt("run", "--json").json`."""

    def call(*arguments):
        try:
            status = main(map(str, arguments))
        except SystemExit as exit:
            status = exit.code
        return Finished(status, *capsys.readouterr())

    return call
