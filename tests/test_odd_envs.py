"""Envs as people really write them: they train, or stop with an error that names the cause."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from envs import Match
from helpers import one_script, python, saved_step, started, two_scripts

from recurrent_rl.audit.lab import checkpoint, same_weights, scalars

pytestmark = two_scripts


@pytest.mark.parametrize("odd", ["mixed info", "array reward", "autograd", "reseeds", "names"])
def test_an_oddity_does_not_change_the_run(script, train, odd):
    names = {"env_id": "a", "id": "b"} if odd == "names" else {}
    (usual, _), (unusual, _) = (train(env="Match", env_kwargs=x, eval_episodes=1) for x in ({}, {"odd": odd, **names}))
    assert same_weights(checkpoint(usual), checkpoint(unusual))


@pytest.mark.parametrize(("last", "frames", "mode"), [("nan", 1, "sync"), ("none", 1, "async"), ("nan", 2, "sync")])
def test_the_observation_that_comes_with_terminated_is_never_read(script, train, last, frames, mode):
    flags = dict(eval_episodes=2, frame_stack=frames)
    usual, first = train(env="Match", **flags)
    blank, second = train(env="Unread", env_kwargs={"last": last}, vector_mode=mode, **flags)
    torch.testing.assert_close(checkpoint(blank)["agent"], checkpoint(usual)["agent"])
    assert first["eval_returns"] == second["eval_returns"]


@one_script
def test_the_observation_that_comes_with_truncated_must_be_sound(script, train):
    with pytest.raises(script.RunError, match="NaN"):
        train(env="Unread", env_kwargs={"ending": "truncated"})


@one_script
@pytest.mark.parametrize("odd", ["child", "mixed info"])
def test_an_oddity_trains_in_async_workers(script, train, odd):
    assert train(env="Match", env_kwargs={"odd": odd}, vector_mode="async")[1]["global_step"] >= 120


@one_script
def test_async_workers_can_use_torch_after_its_threads_have_started(script, train):
    def train_on_two_threads():
        torch.set_num_threads(2)
        (torch.ones(300, 300) @ torch.ones(300, 300)).exp()
        flags = dict(vector_mode="async", torch_threads=2, total_timesteps=20, eval_episodes=1)
        train(env="Match", env_kwargs={"odd": "big product"}, **flags)
        assert torch.get_num_threads() == 2

    with started(train_on_two_threads) as job:
        assert job.wait() == 0


@one_script
@pytest.mark.parametrize(("odd", "message"), [("old reset", "seed"), ("bare reset", "unpack"), ("misshapen", "shape")])
def test_an_unusable_reset_is_refused_before_a_folder_is_made(script, train, odd, message):
    with pytest.raises(script.RunError, match=message):
        train(env="Match", env_kwargs={"odd": odd}, vector_mode="async")
    assert not Path("run0").exists()


@one_script
@pytest.mark.parametrize(
    ("env", "odd", "message"),
    [("Match", "old step", "expected 5"), ("Limited", "old step", "expected 5"), ("Match", "two rewards", "size 1")],
)
def test_an_unusable_step_stops_the_run_and_leaves_its_folder_free(script, train, env, odd, message):
    with pytest.raises(ValueError, match=message):
        train(env=env, env_kwargs={"odd": odd})
    assert [path.name for path in Path("run0").iterdir() if path.name != ".lock"] == []


@one_script
def test_a_simulator_with_one_instance_trains_but_not_beside_evaluations(script, train):
    flags = dict(env="Match", env_kwargs={"odd": "one instance"}, num_envs=1, eval_episodes=1, total_timesteps=40)
    assert train(**flags)[1]["eval_returns"]
    with pytest.raises(RuntimeError, match="the simulator is taken"):
        train(**flags, eval_interval=20)
    assert saved_step("run1") >= 20 and Match.open_now == 0


@one_script
def test_an_env_that_changes_its_action_in_place_changes_nothing(script, train):
    first, second = (checkpoint(train(env="Pushes", env_kwargs={"spoils": spoils})[0]) for spoils in (False, True))
    assert same_weights(first, second)


@one_script
def test_an_observation_outside_its_space_stops_the_run(script, train):
    with pytest.raises(script.RunError, match=r"\['cards'\] of envs \[0 1 2\] .*outside"):
        train(env="Outside")
    policy = script.load_agent(train(env="Outside", env_kwargs={"at": 10})[0] / "checkpoint.pt")  # terminal: unread
    with pytest.raises(script.RunError, match="outside"):
        policy({"cards": [4, 1]})


@one_script
def test_an_info_that_is_no_number_is_named(script, train):
    with pytest.raises(script.RunError, match="winner"):
        train(env="Match", env_kwargs={"odd": "mixed info"}, log_info=["winner"])


@one_script
def test_start_up_says_what_was_understood(script, train, capsys):
    train(env="AnySpace", env_kwargs={"observations": "nested", "actions": "multi"}, total_timesteps=9)
    said = capsys.readouterr().out
    assert "observation['eyes'][1] (32, 40, 3) as image" in said and "observation['more']['a'] () as category" in said


@one_script
def test_a_killed_worker_ends_the_run_after_a_save(script, train, monkeypatch):
    end_iteration = script.Run.end_iteration

    def end_and_kill(run, runner, metrics):
        end_iteration(run, runner, metrics)
        runner.envs.unwrapped.processes[1].kill()

    monkeypatch.setattr(script.Run, "end_iteration", end_and_kill)
    with pytest.raises((EOFError, ConnectionError)):
        train(vector_mode="async")
    assert saved_step("run0") > 0 and "charts/SPS" in scalars("run0")
    for worker in multiprocessing.active_children():
        if worker.name.startswith("Worker"):
            worker.join(60)
            assert not worker.is_alive()


@one_script
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_workers_error_keeps_its_name_and_its_message(script, train):
    with pytest.raises(RuntimeError, match="JSONDecodeError: Expecting property name"):
        train(env="Match", env_kwargs={"odd": "bad json"}, vector_mode="async")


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
    ppo_lstm.train(ppo_lstm.Args(env_id="Mine-v0", vector_mode="async", num_envs=1, num_steps=2, run_dir="run"))
""")
    result = python("program.py", timeout=120)
    assert result.stderr.strip().endswith("Jammed: the belt has jammed") and saved_step("run") == 4, result.stderr
