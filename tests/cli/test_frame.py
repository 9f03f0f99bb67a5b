import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from qrt import __version__
from qrt.cli import COMMANDS, terminal


@pytest.fixture
def start(folder, pytestconfig):
    """Starts the command as a process of its own."""

    def call(*arguments, **environment):
        environment = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath), **environment}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes)

    return call


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example_and_json(qrt, command):
    assert f"\n    {command} " in qrt("--help").out
    text = qrt(command, "--help").out
    assert f"examples:\n  qrt {command}" in text
    assert "\n  --json " in text


def test_version(qrt):
    assert qrt("--version").out == f"qrt {__version__}\n"


@pytest.mark.parametrize(
    "arguments",
    [(), ("walk",), ("run", "--top", "0"), ("run", "--mean", "nan"), ("run", "--to", 1)],
)
def test_a_mistake_in_the_arguments_shows_the_usage(qrt, arguments):
    finished = qrt(*arguments)
    assert (finished.status, finished.err[:10]) == (2, "usage: qrt")


def test_text_from_files_is_neither_markup_nor_escapes(capsys):
    terminal.show_table(["label", "n"], [["[red]猫\x1b[2J", 1], ["x", 10]], right=["n"])
    assert capsys.readouterr().out.splitlines() == [
        "label            n",
        "[red]猫\\x1b[2J   1",
        "x               10",
    ]


def test_a_label_that_the_terminal_cannot_encode_is_escaped(start, folder):
    (folder / "labels.txt").write_text("猫\n" * 10, "utf-8")
    process = start("-m", "qrt", "run", "--labels", "labels.txt", PYTHONIOENCODING="ascii")
    assert "\\u732b" in process.communicate()[0]


def test_the_progress_bar_shows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with terminal.progress("abc", 3, "running") as items:
        assert "".join(items) == "abc"
    assert "3/3" in capsys.readouterr().err


def test_help_imports_nothing_heavy(start):
    imported = start("-X", "importtime", "-m", "qrt", "run", "--help").communicate()[1].split()
    assert "qrt.cli.options" in imported
    assert not {"PIL", "rich", "llvmlite", "distributed", "soundfile"} & set(imported)


def test_a_run_imports_only_what_its_files_need(start):
    np.save("x.npy", np.zeros((8, 8)))
    run = start(
        "-X", "importtime", "-m", "qrt", "run", "models/digits_int8.tflite", "x.npy", "--no-jit"
    )
    printed, imported = run.communicate()
    assert "label" in printed
    unneeded = {"PIL", "soundfile", "soxr", "rich", "matplotlib", "multiprocessing", "concurrent"}
    assert not unneeded & set(imported.split())


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
class TestEndingEarly:
    JOB = (
        "-m",
        "qrt",
        "run",
        "--no-jit",
        "models/digits_int8.tflite",
        *["models/digits_sample.png"] * 999,
    )

    def test_a_closed_pipe_is_silent(self, start):
        with start(*self.JOB) as process:
            assert "scaled" in process.stderr.readline()
            process.stdout.readline()
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == ("", 141)

    @pytest.mark.parametrize("descriptor", [1, 2])
    def test_a_closed_stream_does_not_cost_the_result(self, folder, pytestconfig, descriptor):
        finished = subprocess.run(
            [sys.executable, "-m", "qrt", "run", "--no-jit", "-o", "y.npy"],
            env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)},
            capture_output=True,
            preexec_fn=lambda: os.close(descriptor),
        )
        assert (finished.returncode, (folder / "y.npy").exists()) == (0, True)
        assert b"qrt:" not in finished.stdout

    def test_ctrl_c_leaves_no_traceback(self, start):
        with start(*self.JOB) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate()[1].splitlines()[1:] == ["qrt: interrupted"]
            assert process.returncode == -signal.SIGINT
