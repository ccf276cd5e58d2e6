"""Stable-Baselines3, sb3-contrib and Sample Factory, to compare with. `make bench-setup` installs them."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from benchmarks.launch import first_solved
from benchmarks.store import ROOT
from benchmarks.tasks import Task
from ppo_lstm import Args, ImageEncoder, make_agent_env, make_env

# RecurrentPPO's tuned settings, from hyperparams/ppo_lstm.yml of RL Baselines3 Zoo 2.9.2 (MIT licence).
ZOO_NETWORK = dict(
    ortho_init=False,
    activation_fn=nn.ReLU,
    lstm_hidden_size=64,
    enable_critic_lstm=True,
    net_arch=dict(pi=[64], vf=[64]),
)
ZOO: dict[str, tuple[int, int, dict[str, Any]]] = {  # envs, steps, settings
    "LunarLanderNoVel-v2": (
        32,
        5_000_000,
        dict(n_steps=512, batch_size=128, gae_lambda=0.98, gamma=0.999, n_epochs=4, ent_coef=0.01),
    ),
}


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


def normalised_envs(env_id: str, n: int, gamma: float) -> Any:
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    envs = VecMonitor(DummyVecEnv([partial(make_env, env_id)] * n))
    return VecNormalize(envs, gamma=gamma, norm_obs=type(envs.observation_space).__name__ == "Box")


def recurrent_ppo(env_id: str, seed: int, solved: float, seconds: float) -> dict[str, Any]:
    """With RL Zoo's settings, until the task is solved or `seconds` are up."""
    from sb3_contrib import RecurrentPPO

    n, steps, settings = ZOO[env_id]
    envs = normalised_envs(env_id, n, settings["gamma"])
    model = RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=ZOO_NETWORK, seed=seed, device="cpu", **settings)
    curve: list[list[float]] = []
    started = time.perf_counter()

    def watch(variables: dict[str, Any], _: Any) -> bool:
        elapsed = time.perf_counter() - started
        ended = [[model.num_timesteps, elapsed, i["episode"]["r"]] for i in variables["infos"] if "episode" in i]
        curve.extend(ended)
        return elapsed < seconds and not (ended and first_solved(np.array(curve), solved))

    model.learn(steps, callback=watch)
    return {
        "global_step": model.num_timesteps,
        "train_seconds": time.perf_counter() - started,
        "curve": np.array(curve),
    }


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
        return gym.wrappers.FlattenObservation(make_env(task.env_id, env_kwargs=task.env_kwargs))

    torch.set_num_threads(1)
    envs = VecNormalize(make_vec_env(make, 8, seed=1000 * seed))
    model = RecurrentPPO("MlpLstmPolicy", envs, seed=1000 * seed, device="cpu")
    _wipe_states_first(model.policy)
    model.learn(task.steps)
    fresh = VecNormalize(make_vec_env(make, 8, seed=1000 * seed + 500), training=False)
    fresh.obs_rms = envs.obs_rms
    return float(np.mean(evaluate_policy(model, fresh, task.episodes, return_episode_rewards=True)[0]))


def sample_factory(**flags: Any) -> dict[str, Any]:
    """Runs sample_factory_baseline.py in the environment that `make bench-setup` makes for it."""
    python = ROOT / ".venv-sample-factory" / "bin" / "python"
    if not python.exists():
        raise SystemExit("error: Sample Factory is not installed: run `make bench-setup`")
    with tempfile.TemporaryDirectory() as folder:
        command = [str(python), str(ROOT / "benchmarks" / "sample_factory_baseline.py"), json.dumps(flags)]
        ran = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        if not Path(folder, "result.json").exists():
            raise SystemExit(f"error: Sample Factory failed:\n{ran.stderr[-3000:]}")
        result = json.loads(Path(folder, "result.json").read_text())
    return result | {"curve": np.array(result["curve"])}


TRAINERS: dict[str, Callable[..., dict[str, Any]]] = {"RecurrentPPO": recurrent_ppo, "SampleFactory": sample_factory}
