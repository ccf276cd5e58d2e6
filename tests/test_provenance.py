"""A run carries its code, other code cannot pass for it, and a checkpoint runs none unasked."""

import hashlib
import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import evaluate, main, one_script, resume, two_scripts

import ppo_lstm_wholeseq
from recurrent_rl.audit.lab import checkpoint, load, tiny

# Each changes the policy, and none the weights' shapes.
EDITS = {
    "features": "Agent.features = lambda *args, old=Agent.features: -old(*args)",
    "memory": "Memory.step = lambda self, x, state, old=Memory.step: old(self, x, 0 * state)",
    "normaliser": "Normaliser.forward = lambda *args, old=Normaliser.forward: 2 * old(*args)",
    "observation": "Part.flatten = lambda *args, old=Part.flatten: old(*args)[:, ::-1]",
    "previous action": "Spaces.previous = lambda *args, old=Spaces.previous: 0 * old(*args)",
    "action": "Spaces.env_action = lambda *args, old=Spaces.env_action: 3 - old(*args)",
}
NAMED = """
import gymnasium, envs
gymnasium.register("Named-v0", lambda plugin=None, size=1: envs.Counter())
wrap = envs.add_one
"""


def fork_of(script, more, path="fork.py"):
    Path(path).write_text(f"{Path(script.__file__).read_text()}\n{more}\n")
    return load(Path(path).resolve())


def run_of(script, **flags):
    return script.train(script.Args(**tiny(script, run_dir="run", eval_episodes=2, **{"env": "Paid"} | flags)))


def test_a_run_keeps_its_script_and_the_hash_of_it(script, train):
    folder, summary = train()
    source = Path(script.__file__).read_bytes()
    assert hashlib.sha256(source).hexdigest().startswith(summary["code_hash"])
    assert checkpoint(folder)["code_hash"] == json.loads((folder / "summary.json").read_text())["code_hash"]
    assert (folder / f"script-{summary['code_hash']}.py").read_bytes() == source


@one_script
def test_the_script_that_is_kept_is_the_one_that_ran(script):
    fork, source = fork_of(script, "# as it ran"), Path("fork.py").read_bytes()
    Path("fork.py").write_text("# edited while the run went on")
    assert Path(f"run/script-{run_of(fork)['code_hash']}.py").read_bytes() == source


@two_scripts
@pytest.mark.parametrize("edit", EDITS)
def test_a_forks_checkpoint_is_refused_and_its_saved_script_is_named(script, edit):
    summary = run_of(fork_of(script, EDITS[edit]), ppo=dict(replay_tolerance=1e9))  # `memory` edits only the acting
    saved_script = f"run/script-{summary['code_hash']}.py"
    with pytest.raises(script.RunError, match=saved_script):
        script.load_agent("run/checkpoint.pt")
    for reopen in (evaluate, resume):
        with pytest.raises(script.RunError, match=saved_script):
            reopen(script, "run")


@one_script
@pytest.mark.parametrize(
    "edit", ["", "Agent.step = lambda self, inputs, state, old=Agent.step: old(self, inputs, state)"]
)
def test_a_harmless_edit_loads_and_is_recorded(script, edit):
    first, fork = run_of(script), fork_of(script, f"{edit}  # a comment".strip())
    assert evaluate(fork, "run")["eval_returns"] == first["eval_returns"]
    second = resume(fork, "run", total_timesteps=150)
    assert [parent["code_hash"] for parent in second["lineage"]] == [first["code_hash"]] != [second["code_hash"]]
    assert {path.stem for path in Path("run").glob("*.py")} == {f"script-{x['code_hash']}" for x in (first, second)}


@one_script
def test_the_saved_script_opens_its_run_and_is_never_run_unasked(script):
    summary = run_of(fork_of(script, EDITS["features"]))
    (saved_script,) = Path("run").glob("script-*.py")
    assert evaluate(load(saved_script.resolve()), "run")["eval_returns"] == summary["eval_returns"]
    saved_script.write_text("open('ran', 'w')")
    with pytest.raises(script.RunError, match=saved_script.name):
        evaluate(script, "run")
    assert not Path("ran").exists()


@one_script
def test_another_algorithm_is_refused_though_its_network_is_the_same(script):
    with pytest.raises(script.RunError, match=f"script-{run_of(ppo_lstm_wholeseq)['code_hash']}"):
        evaluate(script, "run")


@one_script
def test_the_lineage_holds_each_run_that_led_here(script):
    first = run_of(script)
    second = resume(script, "run", env_id="envs:Counter-v0", total_timesteps=200, run_dir="tuned")
    third = resume(script, "tuned", total_timesteps=300)
    assert first["lineage"] == [] and len({x["run_id"] for x in (first, second, third)}) == 3
    keys = ("run_id", "global_step", "args")
    assert [[x[key] for key in keys] for x in third["lineage"]] == [[x[key] for key in keys] for x in (first, second)]


@pytest.fixture
def as_another_user(monkeypatch, tmp_path):
    """Writes named.py. Calling the result forgets that it was imported, and who made the runs so far."""
    Path("named.py").write_text(NAMED)
    monkeypatch.syspath_prepend(tmp_path)

    def change_user():
        del sys.modules["named"]
        monkeypatch.setenv("HOME", str(tmp_path / "another"))

    yield change_user
    sys.modules.pop("named", None)


@one_script
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("verb", ["--evaluate", "--resume"])
@pytest.mark.parametrize(
    "flags",
    [
        dict(env="named:Named-v0"),
        dict(env="CartPole-v1", env_wrapper=["named:wrap", "envs:add_one"]),
        dict(env="named:Named-v0", env_kwargs={"plugin": "it's $(text)", "size": 2}, eval_env_kwargs={"plugin": ["b"]}),
    ],
    ids=["env", "wrapper", "arguments"],
)
def test_a_strangers_checkpoint_imports_nothing_until_the_printed_flags_are_added(script, as_another_user, flags, verb):
    first = run_of(script, **flags)
    assert evaluate(script, "run")["eval_returns"] == first["eval_returns"]  # its maker need not name anything
    as_another_user()
    with pytest.raises(SystemExit, match="names code") as refusal:
        main(script, verb, "run/checkpoint.pt")
    script.load_agent("run/checkpoint.pt")
    assert "named" not in sys.modules
    main(script, verb, "run/checkpoint.pt", "--run-dir=again", *shlex.split(refusal.value.code.partition("add: ")[2]))
    again = json.loads(Path("again/summary.json").read_text())
    assert again["eval_returns"] == first["eval_returns"] and again["args"]["env_kwargs"] == first["args"]["env_kwargs"]


@one_script
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_naming_a_part_of_a_strangers_code_trusts_no_more_of_it(script, as_another_user):
    run_of(script, env="named:Named-v0", env_kwargs={"plugin": "other"}, env_wrapper=["named:wrap"])
    as_another_user()
    for given, missing in [
        ({"env_kwargs": {"plugin": "other"}}, "--env-wrapper"),
        ({"env_wrapper": []}, "--env-kwargs"),
    ]:
        with pytest.raises(script.RunError, match=f"add: {missing}"):
            evaluate(script, "run", env_id="named:Named-v0", **given)
    assert "named" not in sys.modules


@one_script
def test_a_users_own_checkpoint_is_a_strangers_once_it_names_other_code(script, as_another_user):
    run_of(script)
    saved = checkpoint("run")
    saved["args"]["env_wrapper"] = ["named:wrap"]
    script.torch.save(saved, "run/checkpoint.pt")
    with pytest.raises(script.RunError, match="named:wrap"):
        evaluate(script, "run")
    assert "named" not in sys.modules


@one_script
def test_gymnasiums_own_ids_need_no_trust_and_no_run_needs_a_home_folder(script, monkeypatch):
    Path("a file").touch()
    monkeypatch.setenv("HOME", str(Path("a file").resolve()))
    first = run_of(script, env="FrozenLake-v1", env_kwargs={"map_name": "8x8"})
    assert evaluate(script, "run")["eval_returns"] == first["eval_returns"]
    script.train(script.Args(**tiny(script, run_dir="named")))
    assert script.load_agent("named/checkpoint.pt")(np.zeros(3)) in range(4)
