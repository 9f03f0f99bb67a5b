"""A failed write names its file and keeps the old one, and a killed write leaves nothing."""

import contextlib
import errno
import os
import signal
import stat
import subprocess
import sys
from unittest import mock

import pytest

from qrt.writing import appending, temporary_file, writing
from tests.kit.platforms import needs_posix


@pytest.fixture(params=["usual", "no unnamed files", "no links"])
def path(request, tmp_path, monkeypatch):
    """On each kind of file system."""
    if request.param == "no unnamed files":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    return tmp_path / "out"


def write(path, content=b"new"):
    with writing(path) as file:
        file.write(content)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@contextlib.contextmanager
def files_of_at_most(nbytes):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_file_is_made_and_replaced(path):
    for content in b"old\n", b"new\n":
        write(path, content)
        assert contents(path.parent) == {"out": content}


@needs_posix
def test_a_file_keeps_its_mode_and_its_links(path):
    write(path)
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    write(link, b"linked")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"linked", 0o640)


@pytest.mark.parametrize("size", [200, 100_000])  # which fail as the file is closed, and at once
def test_a_failed_write_names_its_file_and_keeps_the_old_one(path, size):
    write(path, b"old")
    with pytest.raises(OSError) as failure, files_of_at_most(100):
        write(path, bytes(size))
    assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(path))
    assert contents(path.parent) == {"out": b"old"}


def test_a_place_that_cannot_be_written_is_named(path):
    write(path)
    (folder := path.with_name("folder")).mkdir()
    for place in path / "inner", path.with_name("absent") / "inner", folder:
        with pytest.raises(OSError) as failure:
            write(place)
        assert failure.value.filename == str(place)
    assert sorted(os.listdir(path.parent)) == ["folder", "out"]


@needs_posix
def test_a_pipe_is_not_replaced(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="not a regular file"):
        write(path)
    assert path.is_fifo()


def test_a_failure_of_another_file_keeps_its_name(path):
    with pytest.raises(OSError, match="absent"), writing(path):
        path.with_name("absent").read_bytes()


@pytest.mark.parametrize("opened", [lambda folder: appending(folder / "out"), temporary_file])
def test_other_failed_writes_say_where(tmp_path, opened):
    with pytest.raises(OSError) as failure, files_of_at_most(100), opened(tmp_path) as file:
        file.write(bytes(200))
    assert str(tmp_path) in failure.value.filename


@pytest.mark.skipif(sys.platform != "linux", reason="needs files with no name")
@pytest.mark.parametrize("number", ["SIGKILL", "SIGTERM"])
def test_a_killed_write_leaves_nothing(tmp_path, number):
    program = f"""if True:
        import pathlib, signal, sys
        from qrt import cache_folder, writing

        def pieces():
            yield bytes(100_000)
            signal.raise_signal(signal.{number})

        with writing.writing(pathlib.Path(sys.argv[1])) as file:
            file.write(bytes(100_000))
            cache_folder.write("entry", pieces(), 100_000)
    """
    write(tmp_path / "out", b"old")
    environment = os.environ | {"QRT_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "out"], env=environment)
    assert done.returncode == -getattr(signal, number)
    assert contents(tmp_path) == {"out": b"old"}


def test_a_later_write_removes_abandoned_drafts_only(tmp_path):
    abandoned, live, others = ".qrt-0123456789ab.tmp", ".qrt-ba9876543210.tmp", ".qrt-notes.tmp"
    for name in abandoned, live, others:
        (tmp_path / name).touch()
        if name != live:
            os.utime(tmp_path / name, (1e9, 1e9))
    write(tmp_path / "out")
    assert contents(tmp_path).keys() == {live, others, "out"}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_command_names_its_full_standard_output():
    with open("/dev/full", "wb") as full:
        command = [sys.executable, "-m", "qrt", "cache"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "qrt: error: standard output: No space left on device\n",
    )
