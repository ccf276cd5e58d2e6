"""A loaded policy, in a loop of one's own and in Stable-Baselines3's."""

from functools import partial

import numpy as np
import pytest
from envs import Masked, Paid
from helpers import one_script, two_scripts

from recurrent_rl.audit.lab import Lab, traits


def stirred_policy(script, folder):
    policy = script.load_agent(folder / "checkpoint.pt")
    for parameter in policy.agent.parameters():
        parameter.data.normal_(0, 0.5)
    return policy


def own_loop(policy, make, seed, episodes):
    env, returns = make(), []
    for episode in range(episodes):
        (obs, _), ended, _ = env.reset(seed=None if episode else seed), False, policy.reset()
        returns.append(0.0)
        while not ended:
            action = policy(obs, action_mask=env.shown() if hasattr(env, "shown") else None)
            obs, reward, ended, *_ = env.step(action)
            returns[-1] += reward
    return returns


class PaidExactly(Paid):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(np.sum(action) * obs[1]), *rest


class PaidAndMasked(Masked, PaidExactly):
    pass


def test_stable_baselines3_evaluates_several_envs_as_our_own_loop_does(script, train):
    from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv

    masked = "masks" in traits(script)
    kwargs = {"actions": "multi" if masked else "uneven_box"}
    policy = stirred_policy(script, train(env="Masked" if masked else "Paid", env_kwargs=kwargs)[0])
    makers = [partial(PaidAndMasked if masked else PaidExactly, lengths=[n, 4], **kwargs) for n in (3, 7, 12)]
    (envs := DummyVecEnv(makers)).seed(10)
    evaluate = evaluate_masked if masked else evaluate_policy
    returns, _ = evaluate(policy, envs, n_eval_episodes=9, return_episode_rewards=True, warn=False)
    expected = [x for i, make in enumerate(makers) for x in own_loop(policy, make, 10 + i, 3)]
    assert sorted(returns) == pytest.approx(sorted(expected), rel=1e-3, abs=1e-3)


@two_scripts
def test_predict_takes_one_observation_or_a_batch(script, train):
    folder, summary = train(
        env="AnySpace", env_kwargs={"observations": "nested"}, total_timesteps=9, dqn=dict(end_e=0.5)
    )
    policy, (obs, _) = (
        script.load_agent(folder / "checkpoint.pt"),
        script.make_agent_env(script.Args(**summary["args"])).reset(),
    )
    action, state = policy.predict(obs)
    policy.reset()
    assert action.shape == () and action == policy(obs)
    second = policy(obs)
    assert policy.predict(observation=obs, state=state)[0] == second
    assert len({int(policy.predict(obs, deterministic=False)[0]) for _ in range(40)}) > 1
    with pytest.raises(script.RunError, match=r"\['eyes'\]\[1\] must .* shape \(32, 40, 3\), not \(3, 32, 40\)"):
        policy(obs | {"eyes": (obs["eyes"][0], obs["eyes"][1].transpose(2, 0, 1))})
    with pytest.raises(script.RunError, match=r"\['more'\]\['b'\] must be an array"):
        policy({"eyes": obs["eyes"]})
    with pytest.raises(script.RunError, match="episode_start is not for 1 observations"):
        policy.predict(obs, episode_start=[True, False])


@one_script
@pytest.mark.parametrize("space", ["channels_last", "grid"])
def test_floats_are_refused_for_an_env_of_bytes(script, train, space):
    policy = script.load_agent(train(env="AnySpace", env_kwargs={"observations": space})[0] / "checkpoint.pt")
    obs, _ = script.make_agent_env(policy.agent.args).reset(seed=0)
    assert policy.predict(obs.tolist())[0] == policy.predict(obs)[0]
    with pytest.raises(script.RunError, match="bytes from 0 to 255"):
        policy.predict(obs / 255)


@one_script
def test_a_policy_that_sees_the_reward_asks_for_it(script, train):
    policy, obs = script.load_agent(train(prev_reward=True)[0] / "checkpoint.pt"), np.zeros(3)
    policy(obs)
    assert policy(obs, 1.0) in range(4)
    with pytest.raises(script.RunError, match="pass the reward"):
        policy(obs)


@one_script
def test_dropout_is_off_in_evaluation_and_in_a_loaded_policy(script, train):
    assert not any(module.training for module in script.load_agent(train()[0] / "checkpoint.pt").agent.modules())
    lab, modes = Lab(script, eval_episodes=1), set()
    lab.agent.encoder.register_forward_hook(lambda encoder, *_: modes.add(encoder.training))
    lab.agent.aux.eval()  # as a fork keeps a frozen part
    script.evaluate(lab.agent, lab.args)
    assert modes == {False} and lab.agent.encoder.training and not lab.agent.aux.training
