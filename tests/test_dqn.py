"""dqn_lstm_episodic.py: what its replay stores, costs and brings back."""

import tracemalloc

import numpy as np
import pytest
import torch
from envs import Shifts
from helpers import resume, saved_step

from recurrent_rl.audit.lab import Lab, checkpoint, only, scalars, spy, tags

pytestmark = only("dqn")


def counters(batch, where):
    return [column[keep].int().tolist() for column, keep in zip(batch.inputs.vector[..., 0].T, where.T, strict=True)]


def bytes_a_step(lab):
    lab.collect(9)
    return sum(x[0, 0].nbytes for x in lab.replay.arrays.values())


def test_a_grid_is_stored_as_bits_and_comes_back_whole(script):
    lab = Lab(script, env="AnySpace", env_kwargs={"observations": "grid"})
    lab.collect(9)
    assert sum(lab.replay.arrays[name][0, 0].nbytes for name in ("vector", "bits")) == 7 * 7 * 3
    seen, batch = {tuple(row) for inputs in lab.seen for row in inputs.vector.tolist()}, lab.sample()
    assert {tuple(row) for row in batch.inputs.vector[batch.present].tolist()} <= seen


def test_a_step_takes_the_same_room_for_any_number_of_actions(script):
    few, many = (bytes_a_step(Lab(script, env="Sized", env_kwargs={"choices": n})) for n in (2, 10_000))
    assert few == many


def test_an_iteration_reads_no_more_of_a_larger_replay(script, train, monkeypatch):
    """Rows that were never written take no memory, so a replay can pass for a full one at no cost."""
    open_replay, end_iteration, peaks = script.open_replay, script.Run.end_iteration, []

    def open_full(run):
        replay = open_replay(run)
        replay.time = replay.rows
        replay.arrays["valid"][:] = True
        return replay

    def measure_next(run, *args):
        if tracemalloc.is_tracing():
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        end_iteration(run, *args)
        if run.global_step < run.args.total_timesteps:
            tracemalloc.start()

    monkeypatch.setattr(script, "open_replay", open_full)
    monkeypatch.setattr(script.Run, "end_iteration", measure_next)
    reads = spy(monkeypatch, script.Replay, "read")
    folder, _ = train(buffer_size=3_000_000, save_replay=False, total_timesteps=72)
    assert "losses/td_loss" in scalars(folder) and max(batch.valid.numel() for _, batch in reads) < 1000
    assert max(peaks) < 1_500_000  # half a byte for each step in the replay


def test_changes_are_counted_however_short_an_iteration_is_asked_to_be(script, train):
    weights = checkpoint(train(env="CartPoleNoVel-v1", iteration_steps=1)[0])["agent"]
    assert 80 < weights["encoder.change_normaliser.count"] <= weights["encoder.normaliser.count"] <= 125


def test_a_first_reward_that_comes_before_its_scale_is_known_gives_a_bounded_loss(script):
    lab = Lab(script, False, env="CartPoleNoVel-v1")
    lab.collect(9)
    valid = torch.ones(9, 3, dtype=torch.bool)
    lab.agent.return_normaliser.update(torch.zeros(9, 3, dtype=torch.float64), ~valid, valid)
    assert 0 < script.dqn_loss(lab.agent, lab.sample(), lab.args)[1]["losses/td_loss"] < 1e4


@pytest.mark.parametrize(
    ("flags", "message"),
    [(dict(env="PendulumNoVel-v1"), r"ppo_lstm\.py"), (dict(learning_starts=1000, buffer_size=100), "--buffer-size")],
)
def test_what_dqn_cannot_do_is_refused(script, train, flags, message):
    with pytest.raises(script.RunError, match=message):
        train(**flags)


@pytest.mark.parametrize("buffer_size", [90, 600], ids=["wrapped", "part full"])
@pytest.mark.parametrize("save_replay", [True, False])
def test_resume_brings_the_replay_back(script, train, monkeypatch, save_replay, buffer_size):
    folder, first = train(
        env_kwargs={"lengths": [7]}, save_replay=save_replay, learning_starts=60, buffer_size=buffer_size
    )
    assert (folder / "replay.pt").exists() == save_replay
    calls = spy(monkeypatch, script, "dqn_loss")
    resume(script, folder, total_timesteps=first["global_step"] + 36, batch_size=200)
    assert len(calls) == (3 if save_replay else 0)
    for (_, batch, _), _ in calls:  # the episodes that were under way are not joined to the new ones
        assert all(whole == list(range(whole[0], whole[-1] + 1)) for whole in counters(batch, batch.present))
        assert torch.equal(batch.inputs.previous[..., 0] == 0, batch.inputs.vector[..., 0] == 0)


def test_another_envs_replay_is_not_loaded(script, train):
    resume(script, train()[0], env_kwargs={"rewards": [-1.0]}, total_timesteps=200, run_dir="next")
    assert torch.load("next/replay.pt")["arrays"]["reward"].max() <= 0


@pytest.mark.parametrize("change", [{"buffer_size": 900}, {"num_envs": 6, "buffer_size": 1200}], ids=str)
def test_a_replay_that_does_not_fit_is_refused_and_kept(script, train, change):
    folder, _ = train()
    before, step = (folder / "replay.pt").read_bytes(), saved_step(folder)
    with pytest.raises(script.RunError, match="Move it away"):
        resume(script, folder, total_timesteps=300, **change)
    assert (folder / "replay.pt").read_bytes() == before and saved_step(folder) == step


def test_a_run_that_a_nan_stopped_leaves_none_in_its_replay(script, train):
    with pytest.raises(script.RunError, match="NaN"):
        train(env_kwargs={"fault": "reward", "at": 30})
    assert all(np.isfinite(x.numpy()).all() for x in torch.load("run0/replay.pt")["arrays"].values())
    assert resume(script, "run0")["global_step"] >= 120


def test_an_agent_that_has_left_gives_no_transitions(script, monkeypatch):
    monkeypatch.setattr(Shifts, "acted_on", [])
    lab = Lab(script, env="examples.many_agents:PettingZoo-v0", env_kwargs={"module": "envs"}, vector_mode="native")
    lab.collect(20)
    batches = [lab.sample() for _ in range(100)]
    trained = {tag for batch in batches for tag in tags(batch.inputs)[batch.valid].tolist()}
    assert trained == set(Shifts.acted_on)
