"""Stable-Baselines3, sb3-contrib and Sample Factory, to compare with. `make bench-setup` installs them."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from benchmarks.store import ROOT
from benchmarks.tasks import Task
from ppo_lstm import Args, ImageEncoder, make_agent_env, make_env


class OurCNN(BaseFeaturesExtractor):
    """The scripts' image encoder, so that both sides do the same convolutions."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, 64)
        self.layers = ImageEncoder(list(space.shape), 64).layers

    def forward(self, images: Any) -> Any:
        return self.layers(images)


def time_sb3(
    recurrent: bool,
    env_id: str,
    num_envs: int,
    num_steps: int,
    num_minibatches: int,
    update_epochs: int,
    total_timesteps: int,
    env_wrapper: Sequence[str] = (),
    cuda: bool = False,
) -> dict[str, float]:
    """RecurrentPPO with one shared LSTM of 64 and heads of 64, or PPO with its default two layers of 64."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    def make() -> gym.Env:
        env = make_agent_env(Args(env_id=env_id, env_wrapper=list(env_wrapper)))
        return gym.wrappers.ReshapeObservation(env, (1, 84, 84)) if env_wrapper else env  # Atari, with a channel axis

    envs = VecNormalize(DummyVecEnv([make] * num_envs), norm_obs=not env_wrapper)
    work: dict[str, Any] = dict(
        n_steps=num_steps,
        batch_size=num_envs * num_steps // num_minibatches,
        n_epochs=update_epochs,
        device="cuda" if cuda else "cpu",
        seed=1,
    )
    network: dict[str, Any] = dict(lstm_hidden_size=64, shared_lstm=True, enable_critic_lstm=False, net_arch=[64])
    if env_wrapper:
        network |= dict(features_extractor_class=OurCNN)
    model = (
        RecurrentPPO("CnnLstmPolicy" if env_wrapper else "MlpLstmPolicy", envs, policy_kwargs=network, **work)
        if recurrent
        else PPO("MlpPolicy", envs, **work)
    )
    started = time.perf_counter()
    model.learn(total_timesteps)
    return {"sps": model.num_timesteps / (time.perf_counter() - started)}


def _wipe_states_first(policy: Any) -> None:
    """Makes RecurrentPPO compute the same thing sooner. For scores only: no timing may use this.

    It calls its LSTM once for each step if any episode starts in a minibatch, though they start only in the first row.
    """
    process = policy._process_sequence

    def wiped(features: Any, states: Any, starts: Any, lstm: nn.LSTM) -> Any:
        starts = starts.reshape(states[0].shape[1], -1).clone()  # [sequences, steps]
        states = tuple(x * (1 - starts[:, :1]) for x in states)
        starts[:, 0] = 0
        return process(features, states, starts, lstm)

    policy._process_sequence = wiped


def default_recurrent_ppo(task: Task, seed: int) -> float:
    """The greedy score of RecurrentPPO as it comes, with VecNormalize, on 8 envs. It cannot use masks."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    def make() -> gym.Env:  # its CNN takes no picture as small as ours, so they are flattened too
        return gym.wrappers.FlattenObservation(make_env(task.env_id, **task.env_kwargs))

    torch.set_num_threads(1)
    envs = VecNormalize(make_vec_env(make, 8, seed=1000 * seed))
    model = RecurrentPPO("MlpLstmPolicy", envs, seed=1000 * seed, device="cpu")
    _wipe_states_first(model.policy)
    model.learn(task.steps)
    fresh = VecNormalize(make_vec_env(make, 8, seed=1000 * seed + 500), training=False)
    fresh.obs_rms = envs.obs_rms
    return float(np.mean(evaluate_policy(model, fresh, task.episodes, return_episode_rewards=True)[0]))


def sample_factory(steps: int) -> dict[str, float]:
    """Runs sample_factory_baseline.py in the environment that `make bench-setup` makes for it."""
    python = ROOT / ".venv-sample-factory" / "bin" / "python"
    if not python.exists():
        raise SystemExit("error: Sample Factory is not installed: run `make bench-setup`")
    with tempfile.TemporaryDirectory() as folder:
        command = [str(python), str(ROOT / "benchmarks" / "sample_factory_baseline.py"), str(steps)]
        ran = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        if not Path(folder, "result.json").exists():
            raise SystemExit(f"error: Sample Factory failed:\n{ran.stderr[-3000:]}")
        return json.loads(Path(folder, "result.json").read_text())
