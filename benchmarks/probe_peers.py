"""Other libraries' learners behind a command line, for the probe. Networks and updates are small, to save time.

python benchmarks/probe_peers.py RecurrentPPO --env-id CartPole-v1 --total-timesteps 20000
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from torch import nn, optim

_ENVS = 16
_UNITS = 32
_PPO: dict[str, Any] = dict(n_steps=64, batch_size=256, n_epochs=4, learning_rate=2e-3, ent_coef=0.01, device="cpu")


def _sb3_envs(env_id: str) -> Any:
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([partial(gym.make, env_id)] * _ENVS)


def _recurrent_ppo(env_id: str, steps: int, seed: int) -> None:
    from sb3_contrib import RecurrentPPO

    network = dict(lstm_hidden_size=_UNITS, net_arch=[_UNITS])
    RecurrentPPO("MlpLstmPolicy", _sb3_envs(env_id), policy_kwargs=network, seed=seed, **_PPO).learn(steps)


def _ppo(env_id: str, steps: int, seed: int) -> None:
    from stable_baselines3 import PPO

    PPO("MlpPolicy", _sb3_envs(env_id), seed=seed, **_PPO).learn(steps)


def _pfrl(env_id: str, steps: int, seed: int, **settings: Any) -> None:
    import pfrl

    pfrl.utils.set_random_seed(seed)
    envs: list[Any] = [gym.make(env_id) for _ in range(_ENVS)]
    obs: Any = [env.reset(seed=seed * _ENVS + i)[0] for i, env in enumerate(envs)]
    actions = envs[0].action_space
    actions.seed(seed)
    model = pfrl.nn.RecurrentSequential(
        nn.Linear(len(obs[0]), _UNITS),
        nn.ReLU(),
        nn.LSTM(_UNITS, _UNITS),
        nn.Linear(_UNITS, int(actions.n)),
        pfrl.q_functions.DiscreteActionValueHead(),
    )
    agent = pfrl.agents.DoubleDQN(
        model,
        optim.Adam(model.parameters(), 3e-3),
        pfrl.replay_buffers.EpisodicReplayBuffer(100_000),
        gamma=0.99,
        explorer=pfrl.explorers.LinearDecayEpsilonGreedy(1.0, 0.05, steps // 4, actions.sample),
        replay_start_size=1000,
        minibatch_size=32,
        update_interval=64,
        target_update_interval=256,
        recurrent=True,
        **settings,
    )
    for _ in range(steps // _ENVS):
        results = [env.step(action) for env, action in zip(envs, agent.batch_act(obs), strict=True)]
        obs, reward, terminated, truncated, _ = map(list, zip(*results, strict=True))
        agent.batch_observe(obs, reward, terminated, truncated)
        for i, env in enumerate(envs):
            if terminated[i] or truncated[i]:
                obs[i], _ = env.reset()


PEERS: dict[str, Callable[[str, int, int], None]] = {
    "RecurrentPPO": _recurrent_ppo,
    "SB3-PPO": _ppo,
    "PFRL-DQN": _pfrl,
    "PFRL-DQN-squared-loss": partial(_pfrl, clip_delta=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=list(PEERS))
    parser.add_argument("--env-id", required=True)
    parser.add_argument("--total-timesteps", type=int, required=True)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    PEERS[args.peer](args.env_id, args.total_timesteps, args.seed)


if __name__ == "__main__":
    main()
