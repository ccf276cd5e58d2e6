"""The upgrade tool as a command: single files, forks, secrets, code that a file names, and bad input."""

import enum
import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from fixtures.key_envs import Key, Sampled
from freeze import FIXTURES
from helpers import python
from test_upgrade import contents, edited, env_flags, follow, largest_gap, open_replay, upgrade

import dqn_lstm_episodic as dqn
import ppo_lstm
from recurrent_rl.audit.lab import checkpoint, load
from recurrent_rl.upgrade import run

BOX, DQN = "format3/box", "format3/dqn_wrapped"
QUICK = ["--eval-episodes", "0"]


def refused(*words, saying):
    """The command must fail with these words, and change nothing. Returns its message."""
    before = contents(".")
    with pytest.raises(SystemExit, match=saying) as error:
        upgrade(*words)
    assert contents(".") == before
    return str(error.value)


def command_in(error):
    words = shlex.split(str(error.value).partition("run: ")[2])
    assert words[:3] == ["python", "-m", "recurrent_rl.upgrade"]
    return words


def test_a_script_prints_a_command_that_works():
    shutil.copytree(FIXTURES / "format1/ppo_lstm", "my run's $HOME")
    with pytest.raises(ppo_lstm.RunError) as error:
        ppo_lstm.train(ppo_lstm.Args(resume="my run's $HOME/checkpoint.pt"))
    result = python(*command_in(error)[1:])
    assert result.returncode == 0, result.stderr
    follow(result.stdout, *QUICK)
    assert checkpoint("NEW_FOLDER")["global_step"] >= 2 * checkpoint("my run's $HOME")["global_step"]


@pytest.mark.parametrize("case, file", [("format3/enum_keys", "checkpoint.pt"), ("short/interrupted", "agent.pt")])
@pytest.mark.parametrize("is_alone", [False, True])
def test_the_printed_command_fits_each_kind_of_file(case, file, is_alone):
    path = shutil.copy(FIXTURES / case / file, "model.pt") if is_alone else FIXTURES / case / file
    with pytest.raises(ppo_lstm.RunError) as error:
        ppo_lstm.load_agent(path)
    upgrade(*command_in(error)[3:], *env_flags(case))
    assert largest_gap(ppo_lstm.load_agent("NEW_FOLDER/checkpoint.pt"), case) == 0


@pytest.mark.parametrize("new, file", [("new", "new/checkpoint.pt"), ("new/agent.pt", "new/agent.pt")])
def test_a_single_checkpoint_takes_its_replay_along(new, file):
    printed = upgrade(FIXTURES / DQN / "checkpoint.pt", new)
    assert largest_gap(dqn.load_agent(file), DQN) == 0 and dqn.read(Path("new/replay.pt"))["time"] == 43
    follow(printed, *QUICK)
    assert max(checkpoint(path.parent)["global_step"] for path in Path("new").rglob("checkpoint.pt")) >= 240


def test_a_checkpoint_that_is_converted_beside_the_old_replay_resumes_without_it():
    before = contents(shutil.copytree(FIXTURES / DQN, "old"))
    printed = upgrade("old/checkpoint.pt", "old/new.pt")
    assert "no replay is converted" in printed
    follow(printed, *QUICK)
    assert before.items() < contents("old").items() and checkpoint("old/new-resumed")["global_step"] >= 240


def test_a_replay_is_converted_alone():
    upgrade(FIXTURES / DQN, "whole")
    upgrade(FIXTURES / DQN / "replay.pt", "alone.pt")
    torch.testing.assert_close(torch.load("alone.pt")["arrays"], torch.load("whole/replay.pt")["arrays"])


def test_the_command_has_as_many_processes_as_the_run_had():
    printed = upgrade(edited(BOX, lambda old: old.update(processes=2)), "new")
    assert printed.splitlines()[-1].startswith("torchrun --standalone --nproc-per-node=2 -m ppo_lstm --resume new/")


def test_a_current_run_is_copied():
    upgrade(FIXTURES / DQN, "once")
    assert "already" in upgrade("once", "twice")
    assert contents("twice") == contents("once") and open_replay(Path("twice")).time == 43


# ---- Code that a file names ----


@pytest.fixture
def named_module(monkeypatch):
    """A module that leaves a file behind when it is imported."""
    Path("stranger.py").write_text("open('imported', 'w').close()\nclass Key: pass\n")
    monkeypatch.syspath_prepend(".")
    yield "stranger"
    assert not Path("imported").exists() and "stranger" not in sys.modules


def test_a_checkpoints_env_is_neither_imported_nor_trusted(named_module):
    names = dict(env_id=f"{named_module}:Env-v0", env_wrapper=[f"{named_module}:wrap"])
    printed = upgrade(edited(BOX, lambda old: old["args"].update(names)), "new")
    assert "--env-id stranger:Env-v0 --env-wrapper stranger:wrap" in printed
    with pytest.raises(ppo_lstm.RunError, match="names code"):
        ppo_lstm.train(ppo_lstm.Args(resume="new/checkpoint.pt"))


def test_a_short_runs_env_is_opened_only_if_the_user_names_it(named_module):
    old = Path(shutil.copytree(FIXTURES / "short/ppo_lstm", "old"))
    message = refused(old, "new", saying="If you trust it, add: --env-id envs:Counter-v0 --env-kwargs")
    refused(old, "new", "--env-id", "envs:Counter-v0", saying="add: --env-kwargs")
    upgrade(old, "new", *shlex.split(message.partition("add: ")[2]))
    assert not ppo_lstm.own_mark(checkpoint("new")).exists()
    (old / "summary.json").write_text((old / "summary.json").read_text().replace("envs:", f"{named_module}:"))
    refused(old, "other", saying="--env-id stranger:Counter-v0")


def test_a_function_that_a_file_names_is_not_called():
    class Call:
        def __reduce__(self):
            return shutil.rmtree, ("precious",)

    Path("precious").mkdir()
    refused(edited(BOX, lambda old: old["args"].update(seed=Call())), "new", saying="objects.*shutil.rmtree")


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class ByName(enum.Enum):
    """Stored as Python 3.11.0 stored every enum."""

    LEFT = 1
    RIGHT = 2

    def __reduce_ex__(self, protocol):
        return getattr, (type(self), self.name)


class Sides(Sampled):
    class Inner(enum.Enum):
        LEFT = 1
        RIGHT = 2

    def parts(self):
        return {key: gym.spaces.Box(2, 5, (2,)) for key in self.keys}


@pytest.mark.parametrize("keys", [Side, Sides.Inner, ByName])
def test_keys_of_a_plain_enum_are_read_from_the_env(keys, monkeypatch):
    monkeypatch.setitem(gym.registry, "Sides-v0", gym.envs.registration.EnvSpec("Sides-v0", Sides))
    monkeypatch.setattr(Sides, "keys", keys, raising=False)

    def with_sides(old):
        old["args"]["env_id"] = "Sides-v0"
        for part, key in zip(old["spaces"], keys, strict=False):
            part["path"] = [key]

    with torch.serialization.safe_globals([Key]):
        old = edited("format3/enum_keys", with_sides)
    if keys is ByName:
        refused(old, "new", saying="give --env-id")
    else:
        assert "give --env-id" in upgrade(old, "guessed")
    upgrade(old, "new", "--env-id", "Sides-v0")
    assert ppo_lstm.load_agent("new/checkpoint.pt")(Sides().reset()[0]) in Sides().action_space


# ---- Secrets ----


def test_secrets_are_left_behind():
    secrets = {"api_key": "hunter2", "db": {"url": "postgres://me:hunter3@host"}, "client": "<unsaved> Client(hunter4)"}
    old = Path(shutil.copytree(FIXTURES / "format3/dqn_lstm_episodic", "old"))
    for name in ("checkpoint.pt", "best.pt", "replay.pt"):
        (saved := torch.load(old / name))["args"]["env_kwargs"] |= secrets
        torch.save(saved, old / name)
    summary = json.loads((old / "summary.json").read_bytes()) | {"args": saved["args"]}
    (old / "summary.json").write_text(json.dumps(summary))
    (old / "wandb").mkdir()
    (old / "wandb/config.yaml").write_text("api_key: hunter2")
    (old / "wandb/output.log").write_text("step 120")
    printed = upgrade(old, "new")
    assert not any(b"hunter" in data for data in contents("new").values() if data) and "hunter" not in printed
    assert "fill in api_key, db, client" in printed and "config.yaml is left out" in printed
    assert Path("new/wandb/output.log").exists() and open_replay(Path("new")).time
    with pytest.raises(SystemExit, match=r"give .*api_key.* again"):
        follow(printed)


# ---- Forks ----


def fork(*edits):
    source = ppo_lstm.SOURCE.decode()
    for old, new in [('ALGORITHM = "ppo_lstm"', 'ALGORITHM = "mine"'), *edits]:
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    return "mine.py"


def with_flag(old):
    old["args"]["bonus"] = 0.5


def with_weight(old):
    old["agent"] = {"gain": torch.tensor([7.0])} | old["agent"]


def renamed(old):
    old["algorithm"] = "mine"


@pytest.mark.parametrize("change, cause", [(renamed, "fork 'mine'"), (with_flag, "bonus"), (with_weight, "for gain")])
def test_a_forks_run_is_refused_without_the_fork(change, cause):
    refused(old := edited(BOX, change), "new", saying=f"{cause}.*--script")
    refused(old, "new", "--script", "ppo_lstm", saying="ALGORITHM|bonus|gain")


def test_a_forks_run_is_converted_with_the_fork():
    old = edited(BOX, lambda old: [change(old) for change in (renamed, with_flag, with_weight)])
    flag = ("    gamma: Share", "    bonus: float = 0.0\n    gamma: Share")
    weight = ("        self.aux = ", "        self.gain = nn.Parameter(torch.ones(1))\n        self.aux = ")
    printed = upgrade(old, "new", "--script", fork(flag, weight))
    policy = load(Path("mine.py").resolve()).load_agent("new/checkpoint.pt")
    assert largest_gap(policy, BOX) < 1e-4 and (policy.agent.gain, policy.agent.args.bonus) == (7, 0.5)
    follow(printed, *QUICK)
    assert len(checkpoint("new")["lineage"]) == 1
    refused(FIXTURES / BOX, "other", "--script", "mine.py", saying="also needs gain")


def test_another_optimiser_starts_afresh():
    optimiser = ("    return torch.optim.Adam(", "    return torch.optim.RMSprop(parameters)\n    torch.optim.Adam(")
    printed = upgrade(FIXTURES / BOX, "new", "--script", fork(optimiser))
    assert "starts afresh" in printed and not checkpoint("new")["optimizer"]["state"]


# ---- Bad input ----


def test_paths_that_would_lose_something_are_refused():
    shutil.copytree(FIXTURES / BOX, "old")
    Path("empty").mkdir()
    Path("link").symlink_to("old")
    Path("dangling").symlink_to("nowhere")
    for new in ("old", "empty", "dangling", "old/checkpoint.pt"):
        refused("old/checkpoint.pt", new, saying="exists already")
    refused("old", "old/new", saying="is inside")
    refused("old", "link/new", saying="is inside")
    refused("old", "old/../link/summary.json/new", saying="is inside")
    refused("old/checkpoint.pt", "old/summary.json/new", saying="Not a directory")
    refused("missing", "new", saying="does not exist")
    refused("empty", "new", saying="holds none of")


@pytest.mark.parametrize("name", ["checkpoint.pt", "best.pt", "replay.pt", "summary.json"])
def test_a_damaged_file_is_named(name):
    path = Path(shutil.copytree(FIXTURES / "format3/dqn_lstm_episodic", "old"), name)
    path.write_bytes(path.read_bytes()[:-50])
    refused("old", "a/new", saying=f"{name}.* damaged")
    if name != "checkpoint.pt":
        assert ("left out" in upgrade("old/checkpoint.pt", "new")) == (name == "replay.pt")


def test_a_flipped_bit_is_noticed():
    data = (FIXTURES / BOX / "checkpoint.pt").read_bytes()
    weights = checkpoint(FIXTURES / BOX)["agent"]["encoder.mix.weight"].numpy().tobytes()
    Path("old.pt").write_bytes(data.replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))
    refused("old.pt", "new.pt", saying="checksum")


def test_foreign_files_are_refused():
    refused(FIXTURES / BOX / "episodes.pt", "new", saying="is no checkpoint")
    refused(FIXTURES / BOX / "summary.json", "new", saying="no file of these scripts")
    refused(edited(BOX, lambda old: old.update(format_version=5)), "new", saying="format 5")
    refused(edited(BOX, lambda old: old.pop("spaces"), name="partial"), "new", saying="checkpoint.pt.*spaces")
    stray = edited(DQN, lambda old: old["args"].update(env_id="CartPole-v1"), "replay.pt", name="stray")
    refused(stray, "new", saying="replay.pt: it belongs to another run")


def test_wrong_flags_are_refused():
    short, env = FIXTURES / "short/interrupted", env_flags("short/interrupted")
    Path("old_fork.py").write_text("CHECKPOINT_FORMAT = 3\nact = load_agent = None")
    Path("broken.py").write_text("def")
    refused(short, "new", saying="give the run's --env-id")
    refused(short, "new", "--env-id", "Acrobot-v1", saying="trained on 4 inputs, and Acrobot-v1 gives 6")
    refused(short, "new", "--env-id", "Cartpole-v1", saying="Did you mean CartPole-v1")
    refused(short, "new", *env, "--settings", '{"gama": 0.9}', saying="gama")
    refused(short, "new", *env, "--settings", '{"gamma": 9}', saying="--gamma must be")
    refused(FIXTURES / BOX, "new", "--settings", '{"gamma": 0.9}', saying="only for an agent.pt")
    refused(FIXTURES / BOX, "new", "--script", "missing.py", saying="is no file")
    refused(FIXTURES / BOX, "new", "--script", "ppo_lstm_masked", saying="ALGORITHM")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        refused(FIXTURES / BOX, "new", "--script", "old_fork.py", saying="does not write format 4")
        refused(FIXTURES / BOX, "new", "--script", "broken.py", saying="cannot be imported")


def test_it_is_not_guessed_whether_a_short_run_used_the_envs_mask():
    shutil.copy(FIXTURES / (case := "short/ppo_lstm_masked") / "agent.pt", "agent.pt")
    refused("agent.pt", "new", *env_flags(case), saying="give --script ppo_lstm_masked")
    upgrade("agent.pt", "new", *env_flags(case), "--script", "ppo_lstm_masked")
    assert checkpoint("new")["masked"]


@pytest.mark.parametrize("accident, message", [("signal", "143"), ("full disk", "No space left")])
def test_an_accident_leaves_nothing_behind(accident, message, monkeypatch):
    def copy(*_):
        if accident == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(run.shutil, "copy2", copy)
    refused(FIXTURES / DQN, "a/new", saying=message)
