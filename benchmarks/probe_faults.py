"""Runs a script with one fault planted in it, named after the probe that should find it.

    python benchmarks/probe_faults.py leak ppo_lstm.py --env-id CartPole-v1

A fault wraps a public function or the env, or sets a flag, so it does not depend on the script's text.
"""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch


def _is_dqn(script: Any) -> bool:
    return hasattr(script, "td_targets")


def _wrap_env(script: Any, wrapper: Callable[[gym.Env], gym.Env]) -> None:
    make_env = script.make_env
    script.make_env = lambda *args, **kwargs: wrapper(make_env(*args, **kwargs))


def _flip_sign(script: Any) -> None:
    """Rewards have the wrong sign"""
    _wrap_env(script, lambda env: gym.wrappers.TransformReward(env, lambda reward: -float(reward)))


def _remove_core(script: Any) -> None:
    """No LSTM, and no previous action"""
    sys.argv += ["--lstm-layers", "0", "--no-prev-action"]


def _blank_windows(script: Any) -> None:
    """16-step sequences from a blank state, no previous action"""
    forward = script.Agent.forward
    script.Agent.forward = lambda self, inputs, state, *rest: forward(self, inputs, torch.zeros_like(state), *rest)
    sys.argv += ["--no-prev-action"]  # or the agent may learn to pass the cue along in its own actions
    if _is_dqn(script):
        sys.argv += ["--episodic-update-len", "16"]
    else:
        sys.argv += ["--bptt-len", "16", "--replay-tolerance", "1e9"]


def _keep_state(script: Any) -> None:
    """The state is not wiped at a reset"""
    step = script.Runner.step

    def leaking_step(self: Any, action: torch.Tensor, next_state: torch.Tensor) -> Any:
        result = step(self, action, next_state)
        self.state = next_state
        return result

    script.Runner.step = leaking_step


class _OneEnding(gym.Wrapper):
    def __init__(self, env: gym.Env, terminates: bool) -> None:
        super().__init__(env)
        self.terminates = terminates

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        ended = terminated or truncated
        return obs, reward, ended and self.terminates, ended and not self.terminates, info


def _never_bootstrap(script: Any) -> None:
    """Every ending is a termination"""
    _wrap_env(script, lambda env: _OneEnding(env, terminates=True))


def _always_bootstrap(script: Any) -> None:
    """Every ending is a truncation"""
    _wrap_env(script, lambda env: _OneEnding(env, terminates=False))


def _block_credit(script: Any) -> None:
    """One-reward advantages; a frozen target network"""
    if _is_dqn(script):
        script.update_target = lambda *_: None
    else:
        gae = script.gae
        script.gae = lambda rollout, gamma, gae_lambda: gae(rollout, 0.0, gae_lambda)


def _clip(script: Any) -> None:
    """Clipped rewards; a Huber loss"""
    if _is_dqn(script):
        sys.argv += ["--reward-scale", "1", "--huber-delta", "1"]
    else:
        _wrap_env(script, lambda env: gym.wrappers.ClipReward(env, -1, 1))


class _StaleMask(gym.Wrapper):
    def action_masks(self) -> np.ndarray:
        return self.mask

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self.mask = info["action_mask"]
        return obs, info

    def step(self, action: Any) -> Any:
        self.mask = self.env.get_wrapper_attr("action_masks")()
        *result, info = self.env.step(action)
        return *result, info | {"action_mask": self.mask}


def _delay_mask(script: Any) -> None:
    """The mask is a step old"""
    _wrap_env(script, _StaleMask)


def _share_bounds(script: Any) -> None:
    """Actions get the widest entry's bounds"""

    def widen(env: Any) -> gym.Env:
        space = env.action_space
        widest = gym.spaces.Box(space.low.min(), space.high.max(), space.shape)
        return gym.wrappers.TransformAction(env, lambda action: action, widest)

    _wrap_env(script, widen)


FAULTS: dict[str, Callable[[Any], None]] = {
    "control": _flip_sign,
    "memory": _remove_core,
    "long-memory": _blank_windows,
    "leak": _keep_state,
    "time-limit": _never_bootstrap,
    "termination": _always_bootstrap,
    "late-reward": _block_credit,
    "rare-reward": _clip,
    "masks": _delay_mask,
    "bounds": _share_bounds,
}


def main() -> None:
    _, fault, *sys.argv = sys.argv
    spec: Any = importlib.util.spec_from_file_location(Path(sys.argv[0]).stem, sys.argv[0])
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    FAULTS[fault](script)
    script.main()


if __name__ == "__main__":
    main()
