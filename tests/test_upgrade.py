"""An upgraded run acts, values and resumes as the old one did. freeze.py wrote the old runs."""

import importlib
import json
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from freeze import FIXTURES
from torch.utils._pytree import tree_map

import dqn_lstm_episodic as dqn
from recurrent_rl.audit.lab import checkpoint, close, scalars, spy
from recurrent_rl.runs import Unusable, read_run
from recurrent_rl.upgrade.__main__ import main
from recurrent_rl.upgrade.job import as_flags, load_script
from recurrent_rl.upgrade.reading import read

CASES = sorted(f"{path.parent.name}/{path.name}" for path in FIXTURES.glob("[fs]*/*") if path.is_dir())


def having(file):
    return [case for case in CASES if (FIXTURES / case / file).exists()]


def upgrade(*words):
    """Runs the command, and returns what it printed."""
    with mock.patch.object(sys, "argv", ["upgrade", *map(str, words)]), redirect_stdout(StringIO()) as output:
        main()
    return output.getvalue()


def env_flags(case):
    """What the user of a short script must say: its env is opened to learn the spaces."""
    if case == "short/interrupted":
        return ["--env-id", "CartPoleNoVel-v1"]
    if not case.startswith("short"):
        return []
    args = json.loads((FIXTURES / case / "summary.json").read_bytes())["args"]
    return as_flags({name: args[name] for name in ("env_id", "env_kwargs")})


def follow(printed, *more):
    """Runs the command that ends the output."""
    python, *words = shlex.split(printed.splitlines()[-1])
    name, *flags = words[1:] if words[0] == "-m" else words
    assert python == "python"
    script = load_script(name)
    with mock.patch.object(sys, "argv", [name, *flags, *more]):
        script.main()


def script_of(folder):
    return importlib.import_module(checkpoint(folder)["algorithm"])


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def edited(case, change, file="checkpoint.pt", name="old"):
    """A copy of an old run, after `change` has had its way with one file."""
    folder = Path(shutil.copytree(FIXTURES / case, name))
    change(old := torch.load(folder / file))
    torch.save(old, folder / file)
    return folder


def largest_gap(policy, case, spoil=lambda policy, given: None):
    """How far the policy's actions are from the stored ones."""
    gaps, episodes = [], torch.load(FIXTURES / case / "episodes.pt")
    for episode in tree_map(lambda x: x.numpy() if torch.is_tensor(x) else x, episodes):
        policy.reset()
        for step in episode:
            spoil(policy, step["given"])
            gaps.append(np.abs(policy(**step["given"]) - step["action"]).max())
    return max(gaps)


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Converts each fixture once. Tests only read the result."""

    @cache
    def convert(case):
        new = tmp_path_factory.mktemp("upgraded") / "new"
        return new, upgrade(FIXTURES / case, new, *env_flags(case))

    return convert


def q_scale(args):
    """The old DQN multiplied its normalised rewards, and so its Q-values, by this."""
    return 1 if args.get("reward_scale") else args.get("huber_delta", 1)


def policy_of(folder):
    return script_of(folder).load_agent(folder / "checkpoint.pt")


@pytest.mark.parametrize("case", having("episodes.pt"))
def test_it_takes_the_stored_actions(case, upgraded):
    assert largest_gap(policy_of(upgraded(case)[0]), case) < 1e-4


@pytest.mark.parametrize("case", ["format1/vector", "format2/box", "format3/dqn_wrapped", "short/dict_obs"])
def test_the_stored_actions_depend_on_the_memory_and_the_normaliser(case, upgraded):
    def forget(policy, given):
        policy.state = 0 * policy.state

    def uncentre(policy, given):
        policy.agent.encoder.normaliser.mean.zero_()

    for spoil in (forget, uncentre):
        assert largest_gap(policy_of(upgraded(case)[0]), case, spoil) > 0.01, spoil.__name__


@pytest.mark.parametrize("case", [case for case in having("summary.json") if case.startswith("format1")])
def test_it_repeats_the_old_score_to_within_the_episodes_luck(case, upgraded):
    """These runs stored no actions. Each topples the pole at once, as a policy with one action does."""
    script, old = script_of(new := upgraded(case)[0]), json.loads((FIXTURES / case / "summary.json").read_bytes())
    agent = policy_of(new).agent
    assert script.evaluate(agent, agent.args).mean() == pytest.approx(old["eval_return_mean"], rel=0.35)


@pytest.mark.parametrize("case", CASES)
def test_the_printed_command_resumes_it(case, upgraded, monkeypatch):
    new, printed = upgraded(case)
    before, script = checkpoint(new), script_of(new)
    steps, step = spy(monkeypatch, script, "optimise"), before["global_step"]
    few = dict(run_dir="resumed", total_timesteps=step + (48 if case.startswith("short/dqn") else 18), eval_episodes=0)
    if case == "short/interrupted" or before["args"]["env_id"] == "CartPoleNoVel-v1":
        few |= dict(learning_starts=0, train_frequency=2) if script is dqn else dict(num_steps=8, update_epochs=1)
    follow(printed, *as_flags(few))
    after = checkpoint("resumed")
    assert steps  # DQN updates so soon only if its replay came back
    assert after["global_step"] > step and after["lineage"][0]["code_hash"] == before["code_hash"]
    assert after["spaces"] == before["spaces"] and after["masked"] == before["masked"]
    assert {name for name, x in before["args"].items() if after["args"][name] != x} <= {"resume", *few}
    if not case.startswith("short") and before["optimizer"]["state"]:
        assert after["optimizer"]["state"][0]["step"] == before["optimizer"]["state"][0]["step"] + len(steps)


@pytest.mark.parametrize("case", having("checkpoint.pt"))
def test_the_settings_and_adams_moments_are_kept(case, upgraded):
    old, new = read(FIXTURES / case / "checkpoint.pt"), checkpoint(folder := upgraded(case)[0])
    changed = {name for name, x in old["args"].items() if new["args"].get(name, x) != x}
    inexact = set() if old["args"].get("exact_noise") else {"noise_correlation"}
    inexact |= {"slow_share"} if old["args"].get("norm_memory") else set()  # all units stay normalised
    assert not any(new["args"].get(name) for name in ("inertia", "novelty_coef"))
    assert new["args"].get("final_temperature", 1) == 1
    assert changed <= inexact | ({"huber_delta"} if q_scale(old["args"]) != 1 else set())
    names = [name for name, _ in policy_of(folder).agent.named_parameters()]
    assert new["optimizer"]["state"].keys() == old["optimizer"]["state"].keys()
    for index, then in old["optimizer"]["state"].items():
        now, name = new["optimizer"]["state"][index], names[index]
        weight, old_weight = new["agent"][name], old["agent"][name.replace("spread", "log_std")]
        if name == "encoder.mix.weight":  # the columns of the compressed inputs are new
            is_old = torch.ones(weight.shape[1], dtype=torch.bool)
            is_old[len(old["agent"]["encoder.normaliser.mean"]) : len(new["agent"]["encoder.normaliser.mean"])] = False
            assert not weight[:, ~is_old].any() and not now["exp_avg"][:, ~is_old].any()
            weight, now = weight[:, is_old], {slot: now[slot][:, is_old] for slot in ("exp_avg", "exp_avg_sq")}
        if "axes" in then:  # whitened
            close(now["exp_avg"] @ then["axes"], then["exp_avg"], 1e-6)
            close(now["exp_avg_sq"].sum(1), then["exp_avg_sq"].sum(1), 1e-5)
        else:  # a gradient times its weight changes only as the loss does
            loss = q_scale(old["args"]) ** -2 if name.startswith("actor.") else 1
            for slot, power in [("exp_avg", 1), ("exp_avg_sq", 2)]:
                expected = then[slot] * (loss * old_weight) ** power
                torch.testing.assert_close(now[slot] * weight**power, expected, rtol=1e-5, atol=1e-20)


def test_a_flag_that_the_old_file_lacks_gets_its_old_meaning(upgraded):
    args = checkpoint(upgraded("format1/replay")[0])["args"]
    assert (args["huber_delta"], args["layer_norm"], args["norm_memory"], args["encoder_blocks"]) == (1, 0, 0, 0)
    args = checkpoint(upgraded("short/dqn_lstm_episodic")[0])["args"]
    assert (args["episodic_update_len"], args["batch_size"], args["target_network_frequency"]) == (16, 8, 12)
    args = checkpoint(upgraded("short/interrupted")[0])["args"]
    assert (args["bptt_len"], args["lstm_size"], args["total_timesteps"]) == (32, 64, 1_000_000)


def old_scaled_rewards(case, reward, terminated):
    """The rewards that the old learner's values were sums of, but for `q_scale`."""
    if case.startswith("short"):
        weights = torch.load(FIXTURES / case / "agent.pt")
        args = json.loads((FIXTURES / case / "summary.json").read_bytes())["args"] | {"centre_rewards": True}
        sums = weights.get("reward_sums")
        level, unit = weights["reward_units"] if sums is None else (sums[0] / sums[1], (sums[2] / sums[3]).sqrt())
    else:
        old = checkpoint(FIXTURES / case)
        args, level, unit = old["args"], *(old["agent"][f"return_normaliser.{name}"] for name in ("mean", "std"))
    share = 1 - args["gamma"] * ~terminated
    return ((reward - level * share * args.get("centre_rewards", False)) / unit).float()


@pytest.mark.parametrize(
    "case",
    [
        *("format1/box", "format2/box", "format3/box", "format3/no_centre_rewards", "short/ppo_lstm"),
        *("format2/replay", "format3/dqn_wrapped", "format3/dqn_no_centre_rewards", "short/dqn_lstm_episodic"),
    ],
)
def test_rewards_keep_their_level_and_unit(case, upgraded):
    normaliser = policy_of(upgraded(case)[0]).agent.return_normaliser
    reward, terminated = torch.tensor([[1.0], [-2], [0.5], [3]]), torch.tensor([[False], [False], [False], [True]])
    close(normaliser(reward, terminated), old_scaled_rewards(case, reward, terminated))
    unit = normaliser.std.clone()
    normaliser.update(1000 * reward, terminated, torch.ones_like(terminated))
    close(normaliser.std, unit)  # one iteration does not replace it


def test_a_unit_that_no_reward_has_set_is_not_kept():
    def never_paid(old):
        old["agent"]["return_normaliser.mean"].fill_(0)
        old["agent"]["return_normaliser.std"].fill_(1e-30)

    upgrade(edited("format3/box", never_paid), "new")
    normaliser = policy_of(Path("new")).agent.return_normaliser
    reward, terminated = torch.tensor([[0.0], [1]]), torch.tensor([[False], [True]])
    normaliser.update(reward, terminated, torch.ones_like(terminated))
    assert normaliser(reward, terminated).abs().max() < 1000


@pytest.mark.parametrize("case, gain", [("format1/replay", 1), ("format3/dqn_wrapped", 10), ("format2/replay", 3)])
def test_q_values_are_kept(case, gain):
    old = edited(case, lambda old: old["args"].update({"value_gain": gain} if gain == 3 else {}))
    upgrade(old, "new")
    agent, weights = policy_of(Path("new")).agent, checkpoint(old)["agent"]
    features, inputs = torch.randn(5, 2 * agent.args.lstm_size), mock.Mock(mask=torch.tensor(True))
    for prefix, actor in [("actor.", agent.actor), ("target.actor.", agent.target.actor)]:
        own = {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
        q = actor(features, inputs)
        actor.load_state_dict(own, strict=False)
        advantage = actor.advantage(features).view_as(q)[:, 0, :2]  # the first factor has two choices
        old_q = gain * actor.value(features) + advantage - advantage.mean(1, keepdim=True)
        close(q[:, 0, :2] * q_scale(checkpoint(old)["args"]), old_q, 1e-5)


def test_the_auxiliary_target_keeps_its_statistics(upgraded):
    for case, row in [("format3/nested", 1), ("format3/dqn_wrapped", ...)]:
        old, changes = (
            checkpoint(FIXTURES / case)["agent"],
            policy_of(upgraded(case)[0]).agent.encoder.change_normaliser,
        )
        assert changes.count == old["change_normaliser.count"] > 0
        assert torch.equal(changes.std, old["change_normaliser.std"][row][: len(changes.std)])


def open_replay(folder):
    agent = policy_of(folder).agent
    args = dqn.Args(**dqn.settings(agent.args) | {"resume": str(folder / "checkpoint.pt")})
    return dqn.open_replay(mock.Mock(agent=agent, args=args))


@pytest.mark.parametrize("case", having("replay.pt"))
def test_the_replay_keeps_every_step(case, upgraded):
    replay, old = open_replay(upgraded(case)[0]), torch.load(FIXTURES / case / "replay.pt")
    t, env = np.ogrid[max(old["time"] - old["rows"] + 1, 0) : old["time"], : old["args"]["num_envs"]]
    assert (replay.oldest, replay.time) == (t[0, 0], old["time"])
    now, then = replay.read(t, env), {name: x[t % old["rows"], env] for name, x in old["arrays"].items()}
    bits = torch.from_numpy(np.unpackbits(then["bits"], axis=-1)) if "bits" in then else then["vector"][..., :0]
    assert torch.equal(now.inputs.vector, torch.cat([then["vector"], bits], -1)[..., : replay.spaces.vector_size])
    assert torch.equal(now.inputs.previous, then["previous"]) and torch.equal(now.inputs.pixels, then["pixels"])
    assert torch.equal(now.inputs.mask & policy_of(upgraded(case)[0]).agent.actor.allowed, then["mask"])
    assert torch.equal(now.state, then["state"][:1])
    for name in then.keys() & {"action", "reward", "terminated", "explored"}:
        assert (getattr(now, name) == then[name]).all(), name
    # A step is a transition if the next row is of the same episode.
    assert torch.equal(now.valid[:-1], then["episode"][:-1] == then["episode"][1:])
    assert now.valid.any() and not now.valid[-1].any()


def test_a_replay_without_an_lstm_resumes():
    def drop_memory(old):
        old["args"]["lstm_layers"] = 0
        old["agent"] = {name: x for name, x in old["agent"].items() if "memory." not in name}

    old = edited("format3/dqn_wrapped", drop_memory)
    replay = torch.load(old / "replay.pt")
    replay["arrays"]["state"] = torch.zeros(*replay["arrays"]["reward"].shape, 1)
    torch.save(replay, old / "replay.pt")
    follow(upgrade(old, "new"), "--eval-episodes", "0")
    assert checkpoint("new")["global_step"] >= 240


def test_a_folder_is_converted_whole_and_the_old_one_is_untouched():
    old = Path(shutil.copytree(FIXTURES / "format3/dqn_lstm_episodic", "old"))
    shutil.copy(old / "replay.pt", old / "replay-1.pt")
    shutil.copy(old / "best.pt", old / "my copy.pt")
    (old / "videos/step-120").mkdir(parents=True)
    (old / "videos/step-120/episode.mp4").write_bytes(b"frames")
    (old / "notes.txt").write_text("it hovers")
    (old / "latest").symlink_to("notes.txt")
    before = contents(old)
    upgrade(old, "a/b/new")
    after = contents(new := Path("a/b/new"))
    assert contents(old) == before and sorted(path.name for path in Path().iterdir()) == ["a", "old"]
    converted = {path.name for path, data in before.items() if after[path] != data}
    assert converted == {"checkpoint.pt", "best.pt", "my copy.pt", "replay.pt", "replay-1.pt", "summary.json"}
    assert dqn.load_checkpoint(new / "best.pt")["eval_return"] == torch.load(old / "best.pt")["eval_return"]
    assert dqn.load_checkpoint(new / "my copy.pt") and dqn.read(new / "replay-1.pt")["time"]
    assert (new / f"script-{checkpoint(new)['code_hash']}.py").read_bytes() == dqn.SOURCE
    assert scalars(new) == scalars(old) and (new / "latest").is_symlink()
    then, now = (json.loads((folder / "summary.json").read_bytes()) for folder in (old, new))
    assert all(now[key] == then[key] for key in then if key != "args")


def test_compare_pools_the_seeds_of_one_old_experiment_and_nothing_else():
    def experiment(name, case="format3/box", **flags):
        old = edited(case, lambda old: old["args"].update(flags), name=f"old-{name}")
        summary = json.loads((old / "summary.json").read_bytes())
        (old / "summary.json").write_text(json.dumps(summary | {"args": summary["args"] | flags}))
        upgrade(old, name)
        return read_run(Path(name)).experiment

    first = experiment("first", seed=1)
    assert experiment("second", seed=2) == first
    assert experiment("carried-on", seed=3, resume="run/checkpoint.pt") == first
    assert experiment("ablation", seed=4, adv_floor=0.0) != first
    assert experiment("fine-tuned", seed=5, resume="other/checkpoint.pt") != first
    script = script_of("first")
    script.train(script.Args(**checkpoint("first")["args"] | {"run_dir": "today", "eval_episodes": 0}))
    assert read_run(Path("today")).experiment != first


def test_the_summary_of_an_earlier_launch_does_not_pass_for_the_last():
    upgrade(edited("format3/box", lambda old: old.update(global_step=999)), "new")
    with pytest.raises(Unusable, match="unfinished"):
        read_run(Path("new"))


def test_a_short_runs_summary_is_read_as_a_finished_run(upgraded):
    run = read_run(upgraded("short/ppo_lstm_masked")[0])
    old = json.loads((FIXTURES / "short/ppo_lstm_masked/summary.json").read_bytes())
    assert run.experiment.algorithm == "ppo_lstm_masked" and run.summary["eval_return_mean"] == old["eval_return_mean"]


def test_an_interrupted_run_gets_its_progress_and_the_given_settings():
    old = FIXTURES / "short/interrupted"
    flags = [
        "--script",
        "ppo_lstm_wholeseq",
        "--settings",
        '{"gamma": 0.9}',
        "--env-kwargs",
        '{"max_episode_steps": 9}',
    ]
    upgrade(old, "new", *env_flags("short/interrupted"), *flags)
    new = checkpoint("new")
    assert new["global_step"] == max(scalars(old)["charts/SPS"]) and new["algorithm"] == "ppo_lstm_wholeseq"
    assert new["args"]["gamma"] == 0.9 and new["args"]["env_kwargs"] == {"max_episode_steps": 9}


def test_a_lone_dqn_agent_needs_only_its_env():
    shutil.copy(FIXTURES / (case := "short/dqn_prev_reward") / "agent.pt", "agent.pt")
    upgrade("agent.pt", "new.pt", *env_flags(case))
    assert largest_gap(dqn.load_agent("new.pt"), case) == 0
