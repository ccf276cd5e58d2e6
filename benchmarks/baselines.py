"""Stable-Baselines3 and sb3-contrib, to compare with. They come from requirements-bench.txt."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from benchmarks.curves import thin
from benchmarks.records import load
from ppo_lstm import make_env

# RecurrentPPO's tuned settings, from hyperparams/ppo_lstm.yml of RL Baselines3 Zoo 2.9.2 (MIT licence).
ZOO_NETWORK = dict(
    ortho_init=False,
    activation_fn=nn.ReLU,
    lstm_hidden_size=64,
    enable_critic_lstm=True,
    net_arch=dict(pi=[64], vf=[64]),
)
ZOO: dict[str, tuple[int, int, dict[str, Any]]] = {  # envs, steps, settings
    "CartPoleNoVel-v1": (
        8,
        100_000,
        dict(n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20)
        | dict(learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left),
    ),
    "PendulumNoVel-v1": (
        4,
        100_000,
        dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4),
    ),
    "LunarLanderNoVel-v2": (
        32,
        5_000_000,
        dict(n_steps=512, batch_size=128, gae_lambda=0.98, gamma=0.999, n_epochs=4, ent_coef=0.01),
    ),
}


def time_sb3(
    recurrent: bool,
    env_id: str,
    num_envs: int,
    num_steps: int,
    num_minibatches: int,
    update_epochs: int,
    total_timesteps: int,
) -> dict[str, float]:
    """RecurrentPPO with one shared LSTM of 64 and heads of 64, or PPO with its default two layers of 64."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = VecNormalize(DummyVecEnv([partial(make_env, env_id)] * num_envs))
    work: dict[str, Any] = dict(
        n_steps=num_steps,
        batch_size=num_envs * num_steps // num_minibatches,
        n_epochs=update_epochs,
        device="cpu",
        seed=1,
    )
    network = dict(lstm_hidden_size=64, shared_lstm=True, enable_critic_lstm=False, net_arch=[64])
    model = (
        RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=network, **work)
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


def learn_and_score(
    model: Any, env_id: str, steps: int, seconds: float, evaluate_policy: Any, episodes: int = 50
) -> dict[str, Any]:
    """Trains until `steps` or `seconds` are up, then plays greedy episodes."""
    curve: list[list[float]] = []
    started = time.perf_counter()

    def watch(variables: dict[str, Any], _: Any) -> bool:
        elapsed = time.perf_counter() - started
        curve.extend([model.num_timesteps, elapsed, i["episode"]["r"]] for i in variables["infos"] if "episode" in i)
        return elapsed < seconds

    model.learn(steps, callback=watch)
    train_seconds, envs = time.perf_counter() - started, normalised_envs(env_id, 10, model.gamma)
    envs.training, envs.obs_rms = False, getattr(model.env, "obs_rms", None)
    envs.seed(10**6 + 100 * model.seed)
    mean, std = evaluate_policy(model, envs, n_eval_episodes=episodes, deterministic=True)
    scores = {"eval_return_mean": float(mean), "eval_return_std": float(std), "eval_return_no_memory": None}
    return {
        "global_step": model.num_timesteps,
        "train_seconds": train_seconds,
        **scores,
        "curve": thin(np.array(curve)),
    }


def recurrent_ppo(env_id: str, seed: int, as_long_as: str | None = None) -> dict[str, Any]:
    """`as_long_as` names an experiment whose median training time this run is cut to."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.evaluation import evaluate_policy

    n, steps, settings = ZOO[env_id]
    seconds = statistics.median(r["train_seconds"] for r in load(f"learning/{as_long_as}.*")) if as_long_as else np.inf
    envs = normalised_envs(env_id, n, settings["gamma"])
    model = RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=ZOO_NETWORK, seed=seed, device="cpu", **settings)
    return learn_and_score(model, env_id, steps, seconds, evaluate_policy)


def maskable_ppo(env_id: str, seed: int, total_timesteps: int, eval_episodes: int = 50) -> dict[str, Any]:
    """MaskablePPO's own network and learning rate, with the scripts' rollouts, minibatches and entropy bonus."""
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.evaluation import evaluate_policy

    work: dict[str, Any] = dict(n_steps=128, batch_size=256, n_epochs=4, ent_coef=0.01)
    model = MaskablePPO("MlpPolicy", normalised_envs(env_id, 16, 0.99), seed=seed, device="cpu", **work)
    return learn_and_score(model, env_id, total_timesteps, np.inf, evaluate_policy, eval_episodes)


TRAINERS: dict[str, Callable[..., dict[str, Any]]] = {"RecurrentPPO": recurrent_ppo, "MaskablePPO": maskable_ppo}
