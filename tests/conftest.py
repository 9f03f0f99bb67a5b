import os

import pytest

try:
    from hypothesis import settings
except ImportError:  # the environment of tflite-runtime needs only pytest
    pass
else:
    settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
    settings.load_profile("repeatable")


@pytest.fixture(autouse=True, scope="session")
def private_code_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QRT_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("code-cache")))
        yield
