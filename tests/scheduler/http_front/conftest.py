"""The tests of a file share a scheduler, and each has a stand-in worker of its own."""

import pytest

from tests.support.standins import running_scheduler, wait_until
from tests.support.web import Web


@pytest.fixture(scope="module")
def fleet(pieces):
    with running_scheduler(pieces, placement="colocate", served_model_name="maker/pieces") as fleet:
        yield fleet


@pytest.fixture(scope="module")
def web(fleet):
    with Web(fleet.url) as web:
        yield web


@pytest.fixture
def worker(fleet):
    worker = fleet.join("decode", "replica")
    yield worker
    worker.die()
    wait_until(lambda: not fleet.status().workers)
