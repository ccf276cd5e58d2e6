"""PFRL's recurrent double DQN, with the layer sizes of dqn_lstm_episodic.py and none of its additions."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ppo_lstm import make_env


def time_pfrl(
    env_id: str,
    num_envs: int,
    total_timesteps: int,
    learning_starts: int,
    batch_size: int,
    episodic_update_len: int,
    train_frequency: int,
) -> dict[str, float]:
    import pfrl

    envs = [make_env(env_id) for _ in range(num_envs)]
    obs: Any = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    actions: Any = envs[0].action_space

    class SkipLSTM(nn.LSTM):
        """Returns its input beside its output."""

        def forward(self, x: Any, state: Any = None) -> Any:
            output, state = super().forward(x, state)
            return PackedSequence(torch.cat([x.data, output.data], dim=-1), *x[1:]), state

    class Dueling(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.value, self.advantage = (
                nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, n)) for n in (1, actions.n)
            )

        def forward(self, x: Tensor) -> Any:
            advantage = self.advantage(x)
            return pfrl.action_value.DiscreteActionValue(self.value(x) + advantage - advantage.mean(-1, keepdim=True))

    model = pfrl.nn.RecurrentSequential(nn.Linear(len(obs[0]), 64), SkipLSTM(64, 64), Dueling())
    agent = pfrl.agents.DoubleDQN(
        model,
        torch.optim.Adam(model.parameters(), 1e-3),
        pfrl.replay_buffers.EpisodicReplayBuffer(100_000),
        gamma=0.99,
        explorer=pfrl.explorers.ConstantEpsilonGreedy(1.0, actions.sample),
        replay_start_size=learning_starts,
        minibatch_size=batch_size,
        episodic_update_len=episodic_update_len,
        update_interval=train_frequency,
        target_update_interval=train_frequency,
        target_update_method="soft",
        max_grad_norm=10,
        recurrent=True,
    )
    started = time.perf_counter()
    for _ in range(total_timesteps // num_envs):
        steps = [env.step(action) for env, action in zip(envs, agent.batch_act(obs), strict=True)]
        obs, reward, terminated, truncated, _ = zip(*steps, strict=True)
        agent.batch_observe(obs, reward, terminated, truncated)
        ended = np.logical_or(terminated, truncated)
        obs = [env.reset()[0] if over else x for env, x, over in zip(envs, obs, ended, strict=True)]
    assert agent.optim_t > 0, "PFRL made no update"
    return {"sps": total_timesteps / (time.perf_counter() - started), "updates": agent.optim_t}
