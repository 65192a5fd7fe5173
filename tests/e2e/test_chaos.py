"""A short `make chaos`. It needs root, for its network namespaces."""

import sys

import pytest

from tests.support.programs import require, run


@pytest.mark.interop
def test_no_request_fails_or_changes_through_a_kill_a_freeze_a_drain_and_both_partitions():
    require("ip")
    flags = ("--requests", 180, "--faults", 5, "--scheduler-kills", 1)
    report = run(sys.executable, "-m", "benchmarks.chaos", *flags).stdout
    assert "0 of 180" in report
