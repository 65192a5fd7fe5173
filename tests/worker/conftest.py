import functools

import pytest

from tests.support.checkpoints import runner_for, write_checkpoint
from tests.support.worker_rig import alone


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("worker"))


@pytest.fixture(scope="session")
def plain(folder):
    """What a record gives on one worker with nothing else to do."""
    return functools.cache(functools.partial(alone, runner_for(folder, kv_cache_tokens=4096)))
