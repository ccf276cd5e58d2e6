"""Envs as people really write them: they train, or get one line that names the cause."""

import multiprocessing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import Match
from helpers import python

from recurrent_rl.audit.lab import checkpoint, only, same_weights, scalars


@pytest.mark.parametrize("odd", ["mixed info", "array reward", "autograd", "reseeds", "names"])
def test_an_oddity_does_not_change_the_run(script, train, odd):
    names = {"env_id": "a", "id": "b"} if odd == "names" else {}
    (usual, _), (unusual, _) = (train(env="Match", env_kwargs=x, eval_episodes=1) for x in ({}, {"odd": odd, **names}))
    assert same_weights(checkpoint(usual), checkpoint(unusual))


@pytest.mark.parametrize("odd", ["child", "mixed info"])
def test_an_oddity_trains_in_async_workers(script, train, odd):
    assert train(env="Match", env_kwargs={"odd": odd}, vector_mode="async")[1]["global_step"] >= 120


@pytest.mark.parametrize(
    ("env", "odd", "message"),
    [
        ("Match", "old step", "old interface.*shimmy"),
        ("Limited", "old step", "old interface"),
        ("Match", "old reset", "old interface"),
        ("Match", "bare reset", "old interface"),
        ("Match", "two rewards", "must return a float"),
        ("Match", "misshapen", r"must have shape \(4,\), not \(3,\)"),
    ],
)
def test_an_unusable_env_is_refused_before_a_folder_is_made(script, train, env, odd, message):
    with pytest.raises(script.RunError, match=message):
        train(env=env, env_kwargs={"odd": odd}, vector_mode="async")
    assert not Path("run0").exists()


def test_a_simulator_with_one_instance_trains_but_not_beside_evaluations(script, train):
    flags = dict(env="Match", env_kwargs={"odd": "one instance"}, num_envs=1, eval_episodes=1, total_timesteps=40)
    assert train(**flags)[1]["eval_returns"]
    with pytest.raises(script.RunError, match=r"--eval-interval needs a second set of envs.*is taken"):
        train(**flags, eval_interval=20)
    assert not Path("run1/checkpoint.pt").exists() and Match.open_now == 0


@only("ppo")
def test_an_env_that_changes_its_action_in_place_changes_nothing(script, train):
    first, second = (checkpoint(train(env="Pushes", env_kwargs={"spoils": spoils})[0]) for spoils in (False, True))
    assert same_weights(first, second)


def test_an_observation_outside_its_space_stops_the_run(script, train):
    with pytest.raises(script.RunError, match=r"\['cards'\]\[1\] of env 0 is 7, outside .*Discrete\(3, start=1\)"):
        train(env="Outside")
    policy = script.load_agent(train(env="Outside", env_kwargs={"at": 10})[0] / "checkpoint.pt")  # terminal: unread
    with pytest.raises(script.RunError, match="is 4, outside"):
        policy({"cards": [4, 1]})


@only("masks")
def test_a_tuple_of_masks_that_is_gone_after_a_time_limit_is_obeyed(script, train):
    assert train(env="AwkwardMask", eval_episodes=3)[1]["eval_returns"] == [5] * 3


def test_start_up_says_what_was_understood(script, train, capsys):
    train(env="AnySpace", env_kwargs={"observations": "nested", "actions": "multi"}, total_timesteps=9)
    said = capsys.readouterr().out
    assert "observation['eyes'][1]: uint8 (32, 40, 3), read as an image, by a CNN" in said
    assert "observation['more']['a']: int64 (), read as one-hot" in said and "choices among [2, 3]" in said
    weights = checkpoint("run0")["optimizer"]["param_groups"][0]["params"]
    agent = script.load_agent("run0/checkpoint.pt").agent
    assert f"{sum(p.numel() for p in list(agent.parameters())[: len(weights)]):,} parameters" in said
    assert ("no action mask" in said) == hasattr(script, "find_masks")


@pytest.mark.parametrize(("how", "source"), [("method", "action_masks()"), ("info", "info["), ("dict", "observation[")])
def test_a_mask_is_announced_as_used_or_as_ignored(script, capsys, how, source):
    script.read_spaces(script.Args(env_id="envs:Masked-v0", env_kwargs={"how": how}))
    said = capsys.readouterr().out
    assert source in said and ("ppo_lstm_masked.py would use it" in said) != hasattr(script, "find_masks")


def test_the_mask_in_info_is_announced_before_another_in_the_observation(script, capsys, monkeypatch):
    from envs import Masked

    show = Masked.show
    monkeypatch.setattr(Masked, "show", lambda env, *a, **k: (show(env, *a, **k)[0], {"action_mask": ~env.mask}))
    script.read_spaces(script.Args(env_id="envs:Masked-v0", env_kwargs={"how": "dict"}))
    assert "info['action_mask']" in capsys.readouterr().out


def test_a_wrapper_in_make_env_never_sees_the_velocities(script, train, monkeypatch):
    from envs import forbid_velocities

    make_env, made = script.make_env, []
    monkeypatch.setattr(script, "make_env", lambda *a, **k: made.append(1) or forbid_velocities(make_env(*a, **k)))
    train(env="CartPoleNoVel-v1", env_wrapper=["envs:forbid_velocities"], eval_episodes=1)
    assert len(made) == 1 + 3 + 3 * 3


def test_a_game_of_several_lives_is_scored_as_it_reports(script, train):
    folder, summary = train(
        env="Lives", eval_episodes=2, ppo=dict(num_steps=20), dqn=dict(learning_starts=60, iteration_steps=60)
    )
    assert set(scalars(folder)["charts/episodic_return"].values()) == {300}
    assert set(scalars(folder)["charts/episodic_length"].values()) == {15}
    assert (
        summary["eval_returns"]
        == script.train(script.Args(evaluate=f"{folder}/checkpoint.pt"))["eval_returns"]
        == [300] * 2
    )


def test_a_killed_worker_is_named_after_a_save(script, train, monkeypatch):
    end_iteration = script.Run.end_iteration

    def end_and_kill(run, runner, metrics):
        end_iteration(run, runner, metrics)
        runner.envs.processes[1].kill()

    monkeypatch.setattr(script.Run, "end_iteration", end_and_kill)
    with pytest.raises(script.RunError, match="process of env 1 has died"):
        train(vector_mode="async")
    assert checkpoint("run0")["global_step"] > 0 and not multiprocessing.active_children()


def test_a_spawned_worker_finds_the_parents_env_and_its_error_ends_the_run():
    Path("program.py").write_text("""
import multiprocessing, gymnasium, envs, ppo_lstm
if __name__ == "__main__":
    class Jammed(Exception):  # which a spawned worker cannot pickle
        pass

    class Mine(envs.Match):
        def step(self, action):
            if self.t == 5:
                raise Jammed("the belt has jammed")
            return super().step(action)

    multiprocessing.set_start_method("spawn")
    gymnasium.register("Mine-v0", Mine)
    ppo_lstm.train(ppo_lstm.Args(env_id="Mine-v0", vector_mode="async", num_envs=1))
""")
    result = python("program.py", timeout=120)
    assert "saved" in result.stdout and result.stderr.strip().endswith("Jammed: the belt has jammed"), result.stderr


def test_a_table_of_numbers_is_no_picture(script):
    kinds = [
        ((-np.inf, np.inf, (50, 30)), "real"),
        ((-1e10, 1e10, (30, 30)), "real"),
        ((0, 1e4, (30, 30)), "real"),
        ((-10, 10, (30, 30)), "real"),
        ((0, 65535, (30, 30), np.uint16), "image"),
        ((0, 1, (50, 30)), "image"),
        ((-np.inf, np.inf, (3, 32, 32)), "image"),
        ((0, 1, (8, 8, 3)), "real"),
    ]
    assert [script.find_parts(gym.spaces.Box(*box), [])[0].kind for box, _ in kinds] == [kind for _, kind in kinds]
    (loose,) = script.find_parts(gym.spaces.Box(-1e10, 1e10, (3, 32, 32)), [])
    assert np.ptp(loose.flatten(np.linspace(0, 1, 3 * 32 * 32), 1)) == 255  # and is not scaled to a constant


def test_a_checkpoint_that_read_a_table_as_a_picture_goes_on_doing_so(script, train, monkeypatch):
    with monkeypatch.context() as release:
        reading = script.Part("image", [], [28, 28], "float32", [-1e3], [1e3])
        release.setattr(script, "_describe_picture", lambda *_: reading)
        folder, summary = train(env="AnySpace", env_kwargs={"observations": "loose_table"}, total_timesteps=9)
    args = script.Args(**summary["args"])
    assert script.read_spaces(args, checkpoint(folder)).parts == [reading]
    assert script.read_spaces(args).parts[0].kind == "real"
