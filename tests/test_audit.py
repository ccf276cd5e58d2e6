"""What the audit and the smoke run report. prove_audit.py plants every fault."""

import importlib
import pkgutil
import shlex
import tomllib

import pytest
import yaml
from faults import FAULTS, SMOKE_FAULTS, planted, plantings
from forks import (
    DQN,
    FIRST_STATE,
    HONEST,
    INTRINSIC,
    PPO,
    audit_of,
    edited,
    honest,
    recipe,
    smoke_of,
    source_of,
    without_flags,
)
from helpers import python

from recurrent_rl import SCRIPTS, audit
from recurrent_rl.audit.scripts import ROOT, find, load


def checks():
    names = [module.name for module in pkgutil.iter_modules(audit.__path__) if module.name.startswith("test_")]
    modules = [importlib.import_module(f"{audit.__name__}.{name}") for name in names]
    return {name: check for module in modules for name, check in vars(module).items() if name.startswith("test_")}


def test_every_edit_still_applies_and_compiles():
    forks = {(fault, name): planted(fault, name) for fault, name, is_bare in plantings() if not is_bare}
    forks |= {(fork, name): honest(name, fork) for fork, (names, _) in HONEST.items() for name in names}
    for (title, name), source in forks.items():
        assert source != source_of(name), title
        compile(source, title, "exec")


def test_every_fault_names_a_check():
    names = " ".join(checks())
    assert [word for _, words, *_ in FAULTS.values() for word in words.split(" or ") if word not in names] == []


def test_every_check_points_at_parts_that_exist():
    scripts = [load(ROOT / f"{name}.py") for name in SCRIPTS]
    for check in checks().values():
        (mark,) = [mark for mark in check.pytestmark if mark.name == "audit"]
        assert [part for part in mark.args if not any(find(script, part) for script in scripts)] == []


def test_a_fault_is_reported_with_where_to_look(tmp_path):
    (fork := tmp_path / "my idea-2.py").write_text(planted("termination bootstrapped", PPO))
    result = python("-m", "recurrent_rl.audit", fork, "-k", "bootstrapped or starved")
    assert result.returncode == 1 and "audit: 1 passed, 1 failed, 0 not run" in result.stdout
    assert "The last step's target is wrong" in result.stdout and "Look at gae" in result.stdout


def test_a_check_that_is_changed_on_purpose_is_neither_ok_nor_failed():
    flipped, picked = planted("entropy's sign", PPO), ["-k", "entropy_is or bootstrapped"]
    status, report = audit_of(flipped, *picked)
    broken, textbook = report.split("differs from textbook PPO")
    assert status == 1 and "ok      only a trunc" in broken and "FAILED  entropy is a bonus" in textbook
    status, report = audit_of(flipped + textbook.split("as in: ")[-1].splitlines()[0], *picked)
    assert status == 0 and "CHANGED entropy is a bonus" in report
    assert "audit: 1 passed, 0 failed, 0 not run, 1 changed" in report
    status, report = audit_of(flipped + "AUDIT_CHANGED = ['entropy is a bonus']")
    assert status == 4 and "Did you mean 'entropy is a bonus of its weight'" in report


def test_a_deleted_flag_hides_no_fault_and_what_needs_it_is_listed():
    source = without_flags(planted("Gumbel noise upside down", PPO), ["target_kl", "lstm_layers", "clip_vloss"])
    status, report = audit_of(source, "-k", "drawn_as_often or target_kl or step_by_step or value_term")
    assert status == 1 and "FAILED  choices are drawn" in report and "ok      learning sees" in report
    assert "n/a     target kl ends an update: the script has no --target-kl" in report
    assert "half the squared error (in part: the script has no --clip-vloss)" in report


def test_a_check_that_cannot_call_the_fork_is_not_run():
    source = without_flags(source_of(PPO), ["ent_coef"]).replace("make_minibatches", "deal")
    status, report = audit_of(source, "-k", "entropy_falls or padding_changes")
    assert status == 2 and "audit: 0 passed, 0 failed, 2 not run" in report
    assert "the script has no --ent-coef" in report and "the script has no make_minibatches" in report


def test_dropping_a_departure_is_no_failure_unless_asked():
    source = planted("uncentred rewards", PPO)
    status, report = audit_of(source, "-k", "their_level")
    assert status == 0 and "DIFFERS rewards lose their level" in report.split("Our own departures")[1]
    assert audit_of(source, "-k", "their_level", "--departures")[0] == 1


def test_the_user_can_set_flags_for_the_audits_runs():
    source, picked = planted("a negated bonus", PPO), ["-k", "not_punished"]
    assert audit_of(source, *picked)[0] == 1
    assert "audit: 1 passed" in audit_of(source, *picked, "--set", "rnd-coef=0", "--set", "prev_reward=false")[1]
    for setting, message in [("rnd_coeff=0", "Did you mean 'rnd_coef'"), ("rnd_coef", "FLAG=VALUE")]:
        status, report = audit_of(source, "--set", setting)
        assert status == 4 and message in report


def test_a_term_that_is_switched_off_for_the_audit_starves_no_parameter():
    edits = [*recipe(PPO, INTRINSIC), "loss + agent.novelty", "loss + args.rnd_coef * agent.novelty"]
    assert audit_of(edited(source_of(PPO), edits), "-k", "every_parameter", "--set", "rnd_coef=0")[0] == 0


def test_a_parameter_without_a_gradient_is_named():
    status, report = audit_of(planted("a parameter that is never used", PPO), "-k", "every_parameter or goes_down")
    assert status == 1 and "a gradient for memory.spare." in report and "1 passed, 1 failed, 0 not run" in report


def test_a_nan_is_reported_as_a_nan():
    source = edited(source_of(PPO), [*recipe(PPO, FIRST_STATE), "* self.first", "* (self.first - 9).log()"])
    status, report = audit_of(source, "-k", "step_by_step or replayed")
    assert status == 1 and report.count("There is a NaN in what Memory.step returns") == 2


@pytest.mark.parametrize("source", ["x = 1", (ROOT / "examples/ppo_lstm_plain.py").read_text()], ids=["other", "plain"])
def test_a_file_that_is_no_fork_is_sent_to_the_probe(source):
    status, report = audit_of(source)
    assert status == 4 and "nothing can be checked" in report and "recurrent-rl-probe" in report


@pytest.mark.parametrize("format_line", ["CHECKPOINT_FORMAT = 3", ""], ids=["with a harness", "without"])
def test_an_old_fork_gets_its_upgrade_step(format_line):
    status, report = audit_of(edited(source_of(PPO), ["CHECKPOINT_FORMAT = 4", format_line]))
    assert status == 4 and "Audit it with version 0.3" in report and "carry your edit over" in report


@pytest.mark.parametrize(("fault", "name"), [(f, name) for f in SMOKE_FAULTS for name in FAULTS[f][0]])
def test_the_smoke_run_fails(fault, name):
    status, report = smoke_of(planted(fault, name), "-x")
    assert status == 1 and "FAILED" in report and "It stopped" not in report, report


def test_the_smoke_run_passes_with_the_seed_given():
    status, report = smoke_of(source_of(DQN), "--seed", "7")
    assert status == 0 and "'seed': 7" in report and " 0 failed, 0 not run" in report
    assert "ok      the agent remembers" in report and "a memory task" not in report
    status, report = smoke_of(source_of(DQN), "--seed", "-1")
    assert status == 2 and "--seed must be 0 or more" in report


def test_the_example_workflow_makes_a_smoke_run(tmp_path):
    steps = yaml.safe_load((ROOT / "examples" / "smoke.yml").read_text())["jobs"]["smoke"]["steps"]
    program, fork = shlex.split(steps[-1]["run"])
    (tmp_path / fork).write_text(source_of(PPO))
    module, _ = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"][program].split(":")
    result = python("-m", module, fork)
    assert result.returncode == 0 and " 0 failed, 0 not run" in result.stdout
