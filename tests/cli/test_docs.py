"""Runs the `console` examples of each command's page, in order. `...` stands for any text."""

import contextlib
import doctest
import io
import re
import shlex
from pathlib import Path

import pytest

from qrt.cli import main
from tests.kit import needs_peer
from tests.kit.platforms import needs_jit, needs_posix

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [page for page in sorted(DOCS.glob("cli/*.md")) if "```console" in page.read_text("utf-8")]
NEEDS = {"bench": needs_peer, "compare": needs_peer}
NEEDS |= dict.fromkeys(["cache", "inspect", "profile"], needs_jit)


@needs_posix  # whose paths and shell the examples have
@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.stem, marks=NEEDS.get(page.stem, ())) for page in PAGES]
)
def test_the_examples_print_what_the_manual_says(folder, page, monkeypatch):
    if page.stem == "cache":  # It empties the cache, which other tests share.
        monkeypatch.setenv("QRT_CACHE_DIR", str(folder / "cache"))
    manual = page.read_text("utf-8")
    sessions = "".join(re.findall(r"```console\n(.*?)```", manual, re.DOTALL))
    examples = re.findall(r"^\$ qrt(.*)\n((?:[^$].*\n)*)", sessions, re.MULTILINE)
    assert len(examples) == len(re.findall(r"^\$ ", manual, re.MULTILINE)) > 0
    for command, expected in examples:
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = main(shlex.split(command))
        matches = doctest.OutputChecker().check_output(
            expected, printed.getvalue(), doctest.ELLIPSIS
        )
        assert matches, f"qrt{command}\n{printed.getvalue()}"
        assert bool(status) == bool(re.search("qrt: (error|skipped|mismatch)", expected)), command
