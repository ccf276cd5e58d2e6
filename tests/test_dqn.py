"""dqn_lstm_episodic.py: the replay, the targets and the schedules."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import Lab, audit, checkpoint, only, scalars, spy, tags

pytestmark = only("dqn")


def counters(batch, where):
    return [column[keep].int().tolist() for column, keep in zip(batch.inputs.vector[..., 0].T, where.T, strict=True)]


def targets(lab, batch, monkeypatch):
    calls = spy(monkeypatch, lab.script, "td_targets")
    lab.loss(batch)
    return calls[-1][1]


@audit("td_targets", "dqn_loss", "Replay.sample")
@pytest.mark.parametrize("ending", ["terminated", "truncated", "both"])
@pytest.mark.parametrize(("n_step", "window"), [(1, None), (3, 2)])
def test_targets_match_their_definition(script, monkeypatch, ending, n_step, window):
    """A target is not n rewards plus, unless terminated, the target network's value of the agent's choice."""
    flags = dict(n_step=n_step, episodic_update_len=window, burn_in=9, gamma=0.9, reward_scale=2.0)
    lab = Lab(script, env_kwargs={"lengths": [6], "ending": ending}, **flags)
    lab.collect(14)
    online, frozen, mask = lab.reference(), lab.reference(lab.agent.target), lab.runner.inputs.mask[0].clone()
    expected = {}
    for env in range(3):
        for t, seen in enumerate(lab.seen[:14]):
            n = min(n_step, 6 - t % 7)
            later = tags(lab.seen[t + n])[env].item()
            value = lab.agent.target.actor(frozen[later], mask)[0, lab.agent.actor(online[later], mask).argmax()]
            bootstrap = ending == "truncated" or t % 7 + n < 6
            future = 0.9**n * value * bootstrap
            expected[tags(seen)[env].item()] = sum(2 * 0.9**k for k in range(n)) + future.item()
    for batch in lab.batches()[:4]:
        wanted = [expected[tag] for tag in tags(batch.inputs)[batch.valid].tolist()]
        assert targets(lab, batch, monkeypatch)[batch.valid].tolist() == pytest.approx(wanted, abs=1e-4)


@audit("DuelingActor.forward", "dqn_loss")
def test_illegal_actions_enter_no_target_and_no_mean(script, monkeypatch):
    """The value of an illegal action reaches a target or the dueling mean."""
    lab = Lab(script, env="Masked", env_kwargs={"ending": "truncated"})
    lab.collect(20, epsilon=1.0)
    batch = lab.sample()
    plain, boost = lab.loss(batch), 100.0 * ~batch.inputs.mask.flatten(-2)
    for actor in (lab.agent.actor, lab.agent.target.actor):
        actor.advantage.register_forward_hook(lambda module, args, advantage: advantage + boost)
    assert plain[3].isfinite().all()
    torch.testing.assert_close(lab.loss(batch), plain)


@audit("Replay.sample", "Replay.choose")
@pytest.mark.parametrize("burn_in", [0, 2, 10])
def test_windows_and_burn_in_stay_within_the_episode(script, burn_in):
    """A burn-in has the wrong length or crosses an episode's start, or some steps are never trained."""
    lab = Lab(script, env_kwargs={"lengths": [1, 3, 12]}, burn_in=burn_in, episodic_update_len=4, batch_size=64)
    lab.collect(19)
    trained = set()
    for batch in lab.batches():
        for whole, window in zip(counters(batch, batch.present), counters(batch, batch.valid), strict=True):
            assert whole == list(range(max(window[0] - burn_in, 0), whole[-1] + 1))
            assert len(window) == min(4, whole[-1])
        trained |= set(tags(batch.inputs)[batch.valid].tolist())
    assert len(trained) == 3 * (1 + 3 + 12)


@audit("Replay.add", "Replay.choose")
@pytest.mark.parametrize("length", [150, 10**9])
def test_an_episode_longer_than_the_buffer_is_sampled_everywhere(script, length):
    """An episode that is under way or partly overwritten cannot be sampled at every offset, or gives stale steps."""
    flags = dict(num_envs=1, buffer_size=100, episodic_update_len=8, batch_size=256)
    lab = Lab(script, env_kwargs={"lengths": [length]}, **flags)
    lab.collect(151)
    windows = {tuple(window) for batch in lab.batches() for window in counters(batch, batch.valid)}
    assert windows == {tuple(range(start, start + 8)) for start in range(51, 143)}


def test_a_wrapped_replay_gives_only_real_stretches(script):
    rng = np.random.default_rng(0)
    for _ in range(8):
        flags = dict(buffer_size=int(rng.integers(6, 60)), episodic_update_len=[None, 1, 5][rng.integers(3)])
        lab = Lab(script, env_kwargs={"lengths": rng.integers(1, 25, 4).tolist()}, **flags)
        lab.collect(2)
        for _ in range(40):
            lab.collect(1)
            batch, history = lab.sample(), torch.stack([tags(seen) for seen in lab.seen])
            for b in batch.valid.any(0).nonzero()[:, 0]:
                stretch = tags(batch.inputs)[batch.present[:, b], b]
                ((t, env),) = (history == stretch[0]).nonzero()
                assert torch.equal(history[t : t + len(stretch), env], stretch)
                assert (batch.inputs.vector[batch.present[:, b], b, 0].diff() == 1).all()
                assert not batch.valid[len(stretch) - 1 :, b].any()


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_whole_episodes_are_drawn_by_priority_and_weights_undo_it(script, alpha):
    flags = dict(num_envs=1, episodic_update_len=None, batch_size=4000, priority_alpha=alpha)
    lab = Lab(script, env_kwargs={"lengths": [2, 10]}, **flags)
    lab.collect(14)
    batch, episodes = lab.replay.sample(1.0, torch.device("cpu"))
    lab.replay.prioritise(episodes, batch.valid * torch.where(batch.valid.sum(0) == 2, 9.0, 1.0), batch.valid)
    batch = lab.sample()
    short = batch.valid.sum(0) == 2
    assert short.float().mean().item() == pytest.approx(0.9 if alpha else 0.5, abs=0.03)
    assert (batch.weight * short).mean().item() == pytest.approx(0.5, abs=0.03)


@audit("learn", "update", "dqn_loss")
def test_the_logged_loss_is_the_real_one(script, train, monkeypatch):
    """losses/td_loss is logged before the first update, or is not the mean Huber loss of the trained steps."""
    calls = spy(monkeypatch, script, "dqn_loss")
    flags = dict(env_kwargs={"lengths": [2, 7]}, learning_starts=100, total_timesteps=150, priority_alpha=0.0)
    logs = scalars(train(**flags, iteration_steps=75)[0])
    assert len(logs["charts/SPS"]) == 3 and len(calls) > 1
    error = torch.cat([result[2][args[1].valid] for args, result in calls])
    huber = torch.nn.functional.huber_loss(error, 0 * error).item()
    assert huber > 0 and list(logs["losses/td_loss"].values()) == [pytest.approx(huber, rel=1e-3)]


@audit("learn", "times_due")
def test_periods_count_env_steps(script, train, monkeypatch):
    """The number of updates or of target updates is not the number of env steps over the period."""
    counts = Counter()
    monkeypatch.setattr(script, "update", lambda *args: counts.update(["update"]) or Counter())
    monkeypatch.setattr(script, "update_target", lambda *args: counts.update(["target"]))
    train(
        total_timesteps=5010, target_network_frequency=501, train_frequency=10, learning_starts=0, iteration_steps=1000
    )
    assert counts == {"update": 501, "target": 10}


@audit("update_target")
@pytest.mark.parametrize("tau", [0.25, 1.0])
def test_the_target_network_follows_the_agent(script, tau):
    """The target network does not move by tau toward the agent."""
    agent = Lab(script).agent
    before = {name: p.clone() for name, p in agent.target.named_parameters()}
    script.update_target(agent, tau)
    for name, p in agent.target.named_parameters():
        torch.testing.assert_close(p, tau * agent.get_parameter(name).detach() + (1 - tau) * before[name])


@audit("check_args")
def test_a_warm_up_larger_than_the_buffer_is_refused(script, train):
    """A run whose warm-up cannot fit in its replay is allowed to start."""
    with pytest.raises(script.RunError, match=r"learning-starts.*buffer-size"):
        train(learning_starts=1000, buffer_size=100)


def test_continuous_actions_are_refused(script, train):
    with pytest.raises(script.RunError, match=r"ppo_lstm\.py"):
        train(env="PendulumNoVel-v1")


@pytest.mark.parametrize("save_replay", [True, False])
def test_resume_brings_the_replay_back(script, train, monkeypatch, save_replay):
    folder, first = train(env_kwargs={"lengths": [7]}, save_replay=save_replay, learning_starts=60, priority_alpha=0.6)
    assert (folder / "replay.pt").exists() == save_replay
    calls, resume = spy(monkeypatch, script, "dqn_loss"), str(folder / "checkpoint.pt")
    script.train(script.Args(resume=resume, total_timesteps=first["global_step"] + 36, batch_size=200))
    assert len(calls) == (3 if save_replay else 0)
    for (_, batch, _), _ in calls:  # the episodes that were under way are not joined to the new ones
        assert all(whole == list(range(whole[0], whole[-1] + 1)) for whole in counters(batch, batch.present))


def test_another_envs_replay_is_not_loaded(script, train, capsys):
    path = str(train()[0] / "checkpoint.pt")
    saved = torch.load(path)
    saved["args"]["env_kwargs"] = {"rewards": [-1.0]}  # as after a resume that was killed before it saved its replay
    torch.save(saved, path)
    script.train(script.Args(resume=path, total_timesteps=200, run_dir="next"))
    assert "no replay is loaded" in capsys.readouterr().out
    assert torch.load("next/replay.pt")["arrays"]["reward"].max() <= 0


def test_the_normaliser_is_ready_for_the_first_update(script, train, monkeypatch):
    means, loss = [], script.dqn_loss
    monkeypatch.setattr(
        script, "dqn_loss", lambda a, *x: means.append(a.encoder.normaliser.mean[2].item()) or loss(a, *x)
    )
    train(env_kwargs={"offset": 100.0}, iteration_steps=10_000)
    assert means[0] == pytest.approx(100, abs=1)


def test_a_replay_that_does_not_fit_is_refused_and_kept(script, train):
    folder, _ = train()
    before, step = (folder / "replay.pt").read_bytes(), checkpoint(folder)["global_step"]
    with pytest.raises(script.RunError, match="Move it away"):
        script.train(script.Args(resume=str(folder / "checkpoint.pt"), total_timesteps=300, buffer_size=900))
    assert (folder / "replay.pt").read_bytes() == before and checkpoint(folder)["global_step"] == step


def test_an_agent_that_has_left_gives_no_transitions(script):
    from envs import Shifts

    lab = Lab(script, env="examples.many_agents:PettingZoo-v0", env_kwargs={"module": "envs"}, vector_mode="native")
    lab.collect(20)
    batches = [lab.sample() for _ in range(100)]
    trained = {tag for batch in batches for tag in tags(batch.inputs)[batch.valid].tolist()}
    assert trained == set(Shifts.acted_on[-lab.runner.global_step :])


@pytest.mark.parametrize("hold", [1, 10])
def test_holding_random_actions_keeps_their_share(script, hold):
    torch.manual_seed(0)
    actor = script.DuelingActor(np.array([4]), script.Args(lstm_size=4))
    actor.advantage[-1].bias.data[0] = 10  # the greedy action is 0
    features, mask, noise = torch.zeros(200, 8), torch.ones(200, 1, 4, dtype=torch.bool), actor.noise(200, hold)
    actions = torch.stack([actor.act(features, mask, next(noise), 0.4) for _ in range(300)])
    assert actions.flatten().bincount() / actions.numel() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.02)
    repeats = (actions[1:] == actions[:-1])[actions[:-1] > 0].float().mean()
    assert repeats == pytest.approx(1 - 0.9 / hold, abs=0.02)
