"""What happens to a reward on its way to the loss: a fork's bonus, and the scale that forgets."""

import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, needs, only, ours, smoke, textbook
from recurrent_rl.audit.scripts import flags_of, traits
from recurrent_rl.audit.tools import close, spy

RAW = dict(ppo=dict(norm_reward=False), dqn=dict(reward_scale=1.0))


@pytest.fixture
def given(script, train, monkeypatch):
    """Makes a run that learns nothing, and returns the batches from which its targets were made."""
    calls = spy(monkeypatch, script, "td_targets" if "dqn" in traits(script) else "add_targets")

    def run(**flags):
        calls.clear()
        train(learning_rate=0.0, **flags)
        return [args[0] for args, _ in calls]

    return run


def need_raw_rewards(script):
    if not {"norm_reward", "reward_scale"} & flags_of(script):
        pytest.skip("the script has no flag that leaves rewards unscaled")


@smoke
@audit("Runner.step", "collect", "learn", "dqn_loss")
def test_the_envs_reward_reaches_the_targets(script, given):
    """When the env pays more for some steps, learning does not see more for those steps alone."""
    need_raw_rewards(script)
    runs = [given(env_kwargs={"lengths": [3], "rewards": [0.0, pay]}, total_timesteps=72, **RAW) for pay in (0.0, 0.5)]
    gain = torch.cat([(rich.reward - poor.reward)[poor.valid] for poor, rich in zip(*runs, strict=True)])
    assert gain.max() > 0 and gain.min().abs() < 1e-4
    assert ((gain.abs() < 1e-4) | ((gain - gain.max()).abs() < 1e-4)).all()


def largest_effect_of_a_surprise(script, given):
    """The largest change to any reward, and whether its env had just seen the one observation that differs."""
    need_raw_rewards(script)
    flags = dict(env="Surprise", num_envs=4, total_timesteps=96, ppo=RAW["ppo"])
    flags["dqn"] = RAW["dqn"] | dict(learning_starts=92, iteration_steps=999, batch_size=64)
    effects = []
    for calm, odd in zip(*(given(env_kwargs={"size": size}, **flags) for size in (0.0, 50.0)), strict=True):
        has_seen = (odd.inputs.vector != calm.inputs.vector).any(-1).cumsum(0) > 0
        has_seen[:-1] |= has_seen[1:].clone()  # the step that reaches it may be the one that is paid
        effects += zip((odd.reward - calm.reward)[odd.valid].tolist(), has_seen[odd.valid].tolist(), strict=True)
    return max(effects, key=lambda effect: abs(effect[0]))


@audit("learn", "collect", "dqn_loss")
def test_a_bonus_is_paid_to_the_env_that_earned_it(script, given):
    """One env's odd observation changes the reward of another env, or of an earlier step, more than its own."""
    change, has_seen = largest_effect_of_a_surprise(script, given)
    assert has_seen or not change


@textbook("learn", "collect", "dqn_loss")
def test_a_novel_observation_is_not_punished(script, given):
    """An observation unlike any before it lowers the reward: is the sign of a bonus wrong?"""
    change, _ = largest_effect_of_a_surprise(script, given)
    assert change >= 0


class Scale:
    """A ReturnNormaliser, and iterations of rewards for it."""

    def __init__(self, script):
        self.normaliser = Lab(script, gamma=0.8).agent.return_normaliser
        self.terminated = (torch.arange(40) % 5 == 3)[:, None].expand(-1, 8)
        self.valid = ~self.terminated.roll(1, 0)
        self.share = torch.where(self.terminated, 1, 0.2).double()  # the rewards that keep every value at 1
        self.reward = (1 + torch.randn(40, 8).double()) * self.valid

    def __call__(self, reward, times=1):
        """The rewards of the real steps as learning gets them, after that many iterations of them."""
        for _ in range(times):
            self.normaliser.update(reward * self.valid, self.terminated, self.valid)
        return self.normaliser(reward, self.terminated)[self.valid]


@needs("ReturnNormaliser")
@ours("ReturnNormaliser")
@pytest.mark.parametrize(("unit", "level"), [(1e-6, 0), (1e4, 0), (1, 100)])
def test_rewards_lose_their_level_and_their_unit(script, unit, level):
    """Learning gets other rewards when the env's are in another unit, or when a constant is added to every value."""
    plain, changed = Scale(script), Scale(script)
    expected = plain(plain.reward)
    close(changed(unit * plain.reward + level * plain.share), expected, 1e-3)
    assert 0.2 < expected.std() < 2 and expected.mean().abs() < 0.3


@needs("ReturnNormaliser")
@ours("ReturnNormaliser")
def test_scaling_keeps_the_order_of_all_policies(script):
    """Rewards are clipped, or are shifted in a way that makes ending an episode better or worse than it was."""
    scale = Scale(script)
    scale(scale.reward)
    scale.reward[:2, 0] = torch.tensor([1000, -600])
    found = scale(scale.reward, times=0).double()
    basis = torch.stack([scale.reward[scale.valid], scale.share[scale.valid]], dim=1)
    factors = torch.linalg.lstsq(basis, found).solution
    assert factors[0] > 0
    close(basis @ factors, found)


@needs("ReturnNormaliser")
@ours("ReturnNormaliser")
@pytest.mark.parametrize("before", [0, 10])
def test_the_rewards_scale_forgets(script, before):
    """One iteration of huge rewards, early or late, still shrinks the usual ones long after."""
    scale = Scale(script)
    scale(scale.reward, times=before)
    scale(1e6 * scale.reward)
    close(scale(scale.reward, times=50), Scale(script)(scale.reward, times=50), 1e-2)


@needs("ReturnNormaliser")
@ours("ReturnNormaliser")
def test_an_iteration_without_rewards_leaves_the_scale(script):
    """Where rewards are rare, the iterations that have none blow up the scale for those that do."""
    scale = Scale(script)
    expected = scale(scale.reward)
    scale(0 * scale.reward, times=10)
    assert 0.2 < scale(scale.reward, times=0).std() / expected.std() < 5


@needs("ReturnNormaliser")
@ours("learn", "dqn_loss")
def test_learning_gets_the_scaled_rewards(script, given, monkeypatch):
    """The rewards' scale does not see each step once, or targets are made from unscaled rewards."""
    seen, scaled = (spy(monkeypatch, script.ReturnNormaliser, name) for name in ("update", "forward"))
    steps = spy(monkeypatch, script.Runner, "step")
    batches = given(env_kwargs={"lengths": [5, 2], "rewards": [100.0, -300.0]})
    close(batches[-1].reward, scaled[-1][1])
    reward, terminated = (torch.cat([args[i] for args, _ in seen]) for i in (1, 2))
    assert terminated.tolist() == [ended.tolist() for _, (_, ended) in steps]
    close(reward, torch.stack([torch.tensor(paid) for _, (paid, _) in steps]), 5)  # a fork's bonus may be in them


@only("ppo")
@needs("ReturnNormaliser")
@ours("ReturnNormaliser", "Agent")
@pytest.mark.parametrize("reward", [0.0, 7.0])
def test_a_reward_that_tells_nothing_gives_no_advantage(script, reward):
    """With a constant reward and no ending, some action seems better than another: does the critic start at 0?"""
    lab = Lab(script, False, env_kwargs={"lengths": [99], "rewards": [reward]}, norm_adv=False)
    rollout, normaliser = lab.collect(), lab.agent.return_normaliser
    normaliser.update(rollout.reward, rollout.terminated, rollout.valid)
    batch = lab.make_batch(rollout._replace(reward=normaliser(rollout.reward, rollout.terminated)))
    assert batch.advantage.abs().max() < 0.01
