import contextlib
import os
from pathlib import Path

import pytest
import torch
import transformers

from support.deployment import Deployment, RedisServer
from support.tiny import TinyModels

# The process that workers are forked from starts with a fresh import path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
os.environ.pop("SPECPOOL_REDIS_URL", None)
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def redis_server():
    with contextlib.closing(RedisServer()) as server:
        yield server


@pytest.fixture
def deploy(redis_server, tmp_path):
    """Starts a gateway on a pool of its own. Every process ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda model, *flags, redis=redis_server: stack.enter_context(Deployment(redis, tmp_path, model, *flags))


@pytest.fixture(scope="session")
def pool(tiny, redis_server, tmp_path_factory):
    """One target and one imperfect draft, for tests that leave the processes alone."""
    with Deployment(redis_server, tmp_path_factory.mktemp("pool"), tiny()) as deployment:
        deployment.add_target()
        deployment.add_draft(tiny.draft())
        yield deployment.ready()
