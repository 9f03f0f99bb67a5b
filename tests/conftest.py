import gc
import os
import signal
from collections import defaultdict

import pytest

from tests.shares import keep_shares


def pytest_addoption(parser):
    parser.addoption(
        "--every", type=int, default=1, metavar="N", help="of a test's cases, one in N"
    )


def pytest_collection_modifyitems(config, items):
    by_test = defaultdict(list)
    for item in items:
        by_test[item.function].append(item)
    keep_shares(config, items, [(cases, 0) for cases in by_test.values()], config.option.every)


def pytest_collection_finish():
    """Or each `gc.collect()` in a test walks through all the collected tests."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_code_cache(tmp_path_factory):
    """The user's own is left alone. Runs that name a folder share their compiled code."""
    folder = os.environ.get("QRT_CACHE_DIR") or tmp_path_factory.mktemp("code-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QRT_CACHE_DIR", os.fspath(folder))
        yield


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell's background job ignores SIGINT, and so would the processes that tests start."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
