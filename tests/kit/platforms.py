"""Marks for tests that some platforms cannot run."""

import importlib.util
import os

import pytest

needs_jit = pytest.mark.skipif(not importlib.util.find_spec("llvmlite"), reason="needs llvmlite")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX system")
