"""pip asks for llvmlite only where it has a wheel, and the docs say how to do without."""

import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from qrt.runtime.jit import LLVMLITE_RELEASE

tomllib = pytest.importorskip("tomllib")

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIREMENTS = [Requirement(line) for line in PROJECT["dependencies"]]


@pytest.mark.parametrize(
    ("platform", "has_wheel"),
    [
        ("cpython 3.10 linux x86_64", True),
        ("cpython 3.14 linux aarch64", True),
        ("cpython 3.12 darwin arm64", True),
        ("cpython 3.11 win32 AMD64", True),
        ("cpython 3.12 win32 ARM64", True),
        ("cpython 3.11 win32 ARM64", False),
        ("cpython 3.11 win32 x86", False),
        ("cpython 3.11 darwin x86_64", False),
        ("cpython 3.11 linux i686", False),
        ("cpython 3.11 linux armv7l", False),
        ("cpython 3.13 android aarch64", False),
        ("cpython 3.11 freebsd14 arm64", False),
        ("cpython 3.16 linux x86_64", False),
        ("pypy 3.11 linux x86_64", False),
    ],
)
def test_llvmlite_is_asked_for_where_it_has_a_wheel(platform, has_wheel):
    keys = "implementation_name", "python_version", "sys_platform", "platform_machine"
    environment = dict(zip(keys, platform.split()))
    markers = [each.marker for each in REQUIREMENTS if each.name == "llvmlite"]
    assert any(marker.evaluate(environment) for marker in markers) == has_wheel


def test_the_jit_takes_the_release_that_pip_installs():
    wanted = [each.specifier for each in REQUIREMENTS if each.name == "llvmlite"]
    assert {f"{LLVMLITE_RELEASE}.0" in specifier for specifier in wanted} == {True}


def test_the_command_without_llvmlite_installs_everything_else():
    page = (ROOT / "docs/platforms.md").read_text("utf-8")
    (named,) = re.findall(r"^pip install (.*) && pip install --no-deps \.$", page, re.M)
    assert set(named.split()) == {each.name for each in REQUIREMENTS if each.marker is None}


def test_nobody_is_sent_to_the_name_on_pypi_which_is_another_project():
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("qrt/**/*.py")]
    advice = re.compile(r"\bqrt\[\w|install\s+(-\S+\s+)*['\"]?qrt\b")
    assert [file.name for file in files if advice.search(file.read_text("utf-8"))] == []
