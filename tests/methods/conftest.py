import pytest

from jaxossl import runtime


@pytest.fixture(scope="session", autouse=True)
def compilation_cache():
    runtime.prepare()
