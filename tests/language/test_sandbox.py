"""Where a template runs, and what it may do there."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

import qrt
from qrt.language import isolation
from qrt.language.messages import Message
from qrt.language.template import render

pytest.importorskip("jinja2")

ECHO = "{{ messages[0].content }}"
ENDLESS = "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3


def rendered(template=ECHO, text="Hi"):
    return render(template, [Message("user", text)], {})


@pytest.fixture(scope="module", params=["Python", "frozen", "frozen without fork"])
def every_program(request):
    """A frozen program must not start itself."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "Python":
            patch.setattr("sys.frozen", True, raising=False)
            patch.setattr("sys.executable", "absent")
        if request.param == "frozen without fork":
            patch.delattr("os.fork", raising=False)
        isolation.stop_worker()
        yield
        isolation.stop_worker()


class TestOneWorker:
    def test_it_serves_every_request(self):
        rendered()
        worker = isolation._worker
        with pytest.raises(qrt.ModelError):
            rendered("{% if %}")
        assert rendered(f"{ECHO}!", "a\nb" * 10**5) == "a\nb" * 10**5 + "!"
        assert isolation._worker is worker

    @pytest.mark.parametrize("is_seen_to_end", [True, False])
    def test_it_is_replaced_if_it_is_killed(self, is_seen_to_end):
        rendered()
        isolation._worker.kill()
        isolation._worker.wait()
        if not is_seen_to_end:
            isolation._worker.poll = lambda: None
        assert rendered() == "Hi"

    def test_the_reply_to_an_interrupted_request_is_never_read(self):
        rendered()
        worker = isolation._worker
        worker.stdout = Mock(wraps=worker.stdout, readline=Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            rendered("first")
        assert rendered() == "Hi"

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_fork_gets_its_own(self):
        rendered()
        worker = isolation._worker
        if not (child := os.fork()):
            try:
                os._exit(rendered() != "Hi" or isolation._worker is worker)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert rendered() == "Hi" and isolation._worker is worker

    def test_packages_that_only_sys_path_had(self, tmp_path):
        """They are gone from it by the time of the request, and the folder has a json.py."""
        program = f"""if True:
            import pathlib, sys
            sys.path += {[os.path.abspath(path) for path in sys.path]!r}
            import jinja2
            from qrt.language.template import Message, render
            del sys.path[-{len(sys.path)}:]
            pathlib.Path("json.py").write_text("raise SystemExit")
            print(render({ECHO!r}, [Message("user", "Hi")], {{}}))"""
        command = [sys.executable, "-E", "-S", "-W", "error", "-c", program]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.stdout, done.stderr) == ("Hi\n", "")


@pytest.mark.usefixtures("every_program")
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{% include 'sandbox.py' %}", "no loader"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ messages[0].role * 2 * 10**7 }}", "too much memory"),
        ("{{ raise_exception('no system role') }}", "refuses the messages: no system role"),
    ],
)
def test_a_bad_template(template, message):
    with pytest.raises(qrt.Error, match=message):
        rendered(template)
    assert rendered() == "Hi"


@pytest.mark.usefixtures("every_program")
def test_a_template_that_never_ends(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(qrt.ModelError, match="took over"):
        patch.setattr("qrt.language.template.TEMPLATE_SECONDS", 0.3)
        rendered(ENDLESS)
    assert rendered() == "Hi"
