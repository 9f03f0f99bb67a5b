import sys

from qrt import limits
from tests.kit.platforms import needs_jit

pytestmark = needs_jit

MODEL = "models/digits_int8.tflite"


def test_a_terminal_is_told_of_compiling_unless_a_file_serves(qrt, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("qrt.bundle.keys.code_key", lambda: "of no Bundle in memory")
    monkeypatch.setattr(limits, "cache_bytes", 0)
    assert qrt("compile", MODEL, "-o", "digits.qrtc").err == "qrt: compiling...\n"
    assert qrt("inspect", MODEL, "--plan").err == "qrt: compiling...\n"
    assert qrt("inspect", MODEL, "--plan", "--compiled", "digits.qrtc").err == ""


def test_a_command_runs_the_file_and_warns_in_its_own_words(qrt):
    made = qrt("compile", MODEL, "-o", "digits.qrtc", "--json").json
    assert [plan["shapes"] for plan in made["plans"]] == [["1,8,8,1"]]
    assert qrt("run", "--compiled", "digits.qrtc") == qrt("run")
    unfit = qrt("run", "--compiled", "digits.qrtc", "--numerics", "micro")
    assert unfit.status == 0 and unfit.err.count("qrt: warning: ") == 1
    assert "--numerics micro -o " in unfit.err
