"""What the audit reports. prove_audit.py plants every fault."""

import pytest
from faults import planted, plantings
from forks import (
    FIRST_STATE,
    HONEST,
    INTRINSIC,
    PPO,
    SHORT_PPO,
    audit_of,
    edited,
    honest,
    recipe,
    run_audit,
    source_of,
    without_flags,
)

from recurrent_rl.audit.lab import ROOT


def test_every_edit_still_applies():
    for fault, name, is_bare in plantings():
        assert is_bare or planted(fault, name) != source_of(name)
    for fork, (names, _) in HONEST.items():
        assert fork == "unchanged" or all(honest(name, fork) != source_of(name) for name in names)


def test_a_fault_is_reported_with_where_to_look(tmp_path):
    (fork := tmp_path / "my idea-2.py").write_text(planted("termination bootstrapped", PPO))
    result = run_audit(fork, "-k", "bootstrapped or starved")
    assert result.returncode == 1 and "audit: 1 passed, 1 failed, 0 not run" in result.stdout
    assert "The last step's target is wrong" in result.stdout and "Look at gae" in result.stdout


def test_a_check_that_is_changed_on_purpose_is_neither_ok_nor_failed():
    flipped, picked = planted("entropy's sign", SHORT_PPO), ["-k", "entropy_is or bootstrapped"]
    status, report = audit_of(flipped, *picked)
    broken, textbook = report.split("differs from textbook PPO")
    assert status == 1 and "ok      only a trunc" in broken and "FAILED  entropy is a bonus" in textbook
    status, report = audit_of(flipped + textbook.split("as in: ")[-1].splitlines()[0], *picked)
    assert status == 0 and "CHANGED entropy is a bonus" in report
    assert "audit: 1 passed, 0 failed, 0 not run, 1 changed" in report
    status, report = audit_of(flipped + "AUDIT_CHANGED = ['entropy is a bonus']")
    assert status == 4 and "Did you mean 'entropy is a bonus of its weight'" in report


def test_a_deleted_flag_hides_no_fault_and_what_needs_it_is_listed():
    source = without_flags(planted("Gumbel noise upside down", PPO), ["keep_outputs", "lstm_layers", "clip_vloss"])
    status, report = audit_of(source, "-k", "drawn_as_often or only_the_optimiser or step_by_step or value_term")
    assert status == 1 and "FAILED  choices are drawn" in report and "ok      learning sees" in report
    assert "n/a     only the optimiser changes policy and values: the script has no --keep-outputs" in report
    assert "half the squared error (in part: the script has no --clip-vloss)" in report


def test_a_check_that_cannot_call_the_fork_is_not_run():
    source = without_flags(source_of(SHORT_PPO), ["ent_coef"]).replace("make_minibatches", "deal")
    status, report = audit_of(source, "-k", "entropy_falls or padding_changes")
    assert status == 2 and "audit: 0 passed, 0 failed, 2 not run" in report
    assert "the script has no --ent-coef" in report and "the script has no make_minibatches" in report


def test_dropping_a_departure_is_no_failure_unless_asked():
    source = honest(PPO, "plain Adam")
    status, report = audit_of(source, "-k", "whitening")
    assert status == 0 and "DIFFERS whitening" in report.split("Our own departures")[1]
    assert audit_of(source, "-k", "whitening", "--departures")[0] == 1


def test_the_user_can_set_flags_for_the_audits_runs():
    source, picked = honest(SHORT_PPO, "a bonus that stays on"), ["-k", "their_level or every_parameter"]
    assert "DIFFERS rewards lose their level" in audit_of(source, *picked)[1]
    assert "audit: 2 passed" in audit_of(source, *picked, "--set", "rnd-coef=0", "--set", "prev_reward=false")[1]
    for setting, message in [("rnd_coeff=0", "Did you mean 'rnd_coef'"), ("rnd_coef", "FLAG=VALUE")]:
        status, report = audit_of(source, "--set", setting)
        assert status == 4 and message in report


def test_a_term_that_is_switched_off_for_the_audit_starves_no_parameter():
    edits = [*recipe(SHORT_PPO, INTRINSIC), "loss + agent.novelty", "loss + args.rnd_coef * agent.novelty"]
    assert audit_of(edited(source_of(SHORT_PPO), edits), "-k", "every_parameter")[0] == 0


def test_a_parameter_without_a_gradient_is_named():
    status, report = audit_of(planted("a parameter that is never used", PPO), "-k", "every_parameter or goes_down")
    assert status == 1 and "a gradient for memory.spare." in report and "1 passed, 1 failed, 0 not run" in report


def test_a_nan_is_reported_as_a_nan():
    source = edited(source_of(SHORT_PPO), [*recipe(SHORT_PPO, FIRST_STATE), "* self.first", "* (self.first - 9).log()"])
    status, report = audit_of(source, "-k", "step_by_step or bootstrapped")
    assert status == 1 and report.count("There is a NaN in what Memory.step returns") == 2


@pytest.mark.parametrize("source", ["x = 1", (ROOT / "examples/ppo_lstm_plain.py").read_text()], ids=["other", "plain"])
def test_a_file_that_is_no_fork_is_sent_to_the_probe(source):
    status, report = audit_of(source)
    assert status == 4 and "nothing can be checked" in report and "recurrent-rl-probe" in report
