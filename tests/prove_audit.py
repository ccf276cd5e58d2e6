"""`make prove-audit`: the audit catches each planted fault and passes each sound fork. It takes minutes."""

import pytest
from faults import FAULTS, planted, plantings
from forks import HONEST, SCRIPTS, audit_of, honest, smoke_of, source_of


@pytest.mark.parametrize(("fault", "name", "is_bare"), list(plantings()))
def test_the_audit_catches(fault, name, is_bare):
    status, report = audit_of(planted(fault, name, is_bare), "--departures", "-x", "-k", FAULTS[fault][1])
    assert status == 1 and "FAILED" in report, report
    assert not any(error in report for error in ("NameError", "TypeError", "AttributeError")), report  # a botched edit


@pytest.mark.parametrize(("fork", "name"), [(fork, name) for fork, (names, _) in HONEST.items() for name in names])
def test_the_audit_passes(fork, name):
    status, report = audit_of(honest(name, fork))
    assert status == 0 and " 0 failed, 0 not run" in report, report
    assert "DIFFERS" not in report or fork in ("a bare GRU", "a core in log space"), report  # they ignore flags


@pytest.mark.parametrize("seed", range(1, 21))
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_smoke_run_passes(name, seed):
    status, report = smoke_of(source_of(name), "--seed", str(seed))
    assert status == 0, report
