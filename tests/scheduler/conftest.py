from contextlib import ExitStack
from functools import cache

import pytest

from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.model import load_model
from tests.support.dialects import load_family
from tests.support.pieces import write_model
from tests.support.standins import running_scheduler


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("pieces"))


@pytest.fixture(scope="session")
def pieces_model(pieces):
    return load_model(ModelSettings(str(pieces)), SchedulerSettings(served_model_name="pieces"))


@pytest.fixture(scope="session")
def smollm_model(smollm):
    return load_model(ModelSettings(str(smollm)), SchedulerSettings())


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The served model of one of `dialects.FAMILIES`."""
    return cache(lambda family: load_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def scheduler(pieces):
    """Starts a scheduler with the given settings, until the test ends."""
    with ExitStack() as stack:
        yield lambda folder=pieces, **settings: stack.enter_context(running_scheduler(folder, **settings))
