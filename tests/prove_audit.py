"""`make prove-audit`: the audit catches each planted fault and passes each sound fork. It takes minutes."""

import pytest
from faults import FAULTS, planted, plantings
from forks import HONEST, audit_of, honest


@pytest.mark.parametrize(("fault", "name", "is_bare"), list(plantings()))
def test_the_audit_catches(fault, name, is_bare):
    status, report = audit_of(planted(fault, name, is_bare), "--departures", "-x", "-k", FAULTS[fault][1])
    assert status == 1 and "FAILED" in report, report
    assert not any(error in report for error in ("NameError", "TypeError")), report  # a botched edit


@pytest.mark.parametrize(("fork", "name"), [(fork, name) for fork, (names, _) in HONEST.items() for name in names])
def test_the_audit_passes(fork, name):
    status, report = audit_of(honest(name, fork))
    assert status == 0 and " 0 failed, 0 not run" in report, report
    assert "DIFFERS" not in report or fork in ("plain Adam", "a bonus that stays on"), report
