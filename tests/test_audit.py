"""What the audit reports. prove_audit.py plants every fault."""

from forks import FAULTS, HONEST, PPO, run_audit, write_fork


def test_every_edit_still_applies(tmp_path):
    for names, _, *edits in [*FAULTS.values(), *(([PPO], "", *edits) for edits in HONEST.values())]:
        for name in names:
            compile(write_fork(name, edits, tmp_path / "fork.py").read_text(), name, "exec")


def test_a_fault_is_reported_with_where_to_look(tmp_path):
    fork = write_fork(PPO, FAULTS["termination bootstrapped"][2:], tmp_path / "my idea-2.py")
    result = run_audit(fork, "-k", "bootstrapped or starved")
    assert result.returncode == 1 and "audit: 1 passed, 1 failed, 0 not run" in result.stdout
    assert "The last step's target is wrong" in result.stdout and "Look at gae" in result.stdout


def test_a_removed_or_reshaped_function_is_not_run(tmp_path):
    edits = [
        "def gae(",
        "def advantages(",
        "= gae(",
        "= advantages(",
        "def standardise(x: Tensor,",
        "def standardise(y, x,",
    ]
    result = run_audit(write_fork(PPO, edits, tmp_path / "fork.py"), "-k", "bootstrapped or standardised")
    assert result.returncode == 2 and "audit: 0 passed, 0 failed, 2 not run" in result.stdout
    assert "the fork has no gae" in result.stdout and "standardise no longer takes" in result.stdout


def test_a_file_that_is_no_script_is_refused(tmp_path):
    (tmp_path / "other.py").write_text("x = 1")
    result = run_audit(tmp_path / "other.py")
    assert result.returncode == 4 and "nothing was checked" in result.stderr
