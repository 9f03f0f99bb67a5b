import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_code_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QRT_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("code-cache")))
        yield
