"""The Python examples of each page run, in order, in a process and a folder of their own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def examples(page):
    """The page with all but its Python blanked out, so that a traceback has its line numbers."""
    parts = re.split(r"^```python$(.*?)^```$", page.read_text("utf-8"), flags=re.M | re.S)
    return "".join(part if n % 2 else "\n" * part.count("\n") for n, part in enumerate(parts))


PAGES = [
    page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    if examples(page).strip()
]


def test_the_pages_are_found():
    assert {"python.md", "migrating.md"} <= {page.name for page in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    script = tmp_path / page.name
    script.write_text(examples(page), "utf-8")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, check=True)
