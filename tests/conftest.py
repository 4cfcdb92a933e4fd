"""Imports stay inside the fixtures, so that the CUDA tests run with the model's packages alone."""

import contextlib
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in [name for name in os.environ if name.startswith("GATRACK_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def clip():
    from clips import Clip

    return Clip.generate(40)


@pytest.fixture(scope="session")
def model_file():
    from gatrack_model.model_file import read_model_file

    return read_model_file("fast")


@pytest.fixture
def serve():
    """Starts real servers in this process, with the given settings."""
    from harness import Served

    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Served.start(**settings))


@pytest.fixture
def served(serve):
    return serve()


@pytest.fixture(scope="session")
def process():
    """One `gatrack serve` process that many tests share."""
    from harness import ServerProcess

    with ServerProcess.start("--max-message-mb", "8", "--max-targets", "16") as process:
        yield process
