"""Acts with a memory that is cut to the last few steps."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class ShortMemory:
    """Stands in for a script's `act`, and takes the action of an agent that woke up blank `length` observations ago.

    Each step opens a window, which starts as an episode does: with a blank state and no previous action. The W open
    windows of all N envs take a step in one batch, and the oldest acts. So nothing is ever replayed.

    An agent can hand a cue on from each action to the next, past any cut. So a window is told the actions that it chose
    itself, which follow from its own observations alone, unless `real_actions` is set.
    """

    def __init__(self, act: Callable[..., tuple[Tensor, Tensor]], length: int, real_actions: bool = False) -> None:
        self.act, self.length, self.real_actions = act, length, real_actions
        self.states = self.actions = torch.empty(0)  # [W, N, ...], the youngest window first
        self.has_cut = False  # whether any episode has outlasted a window

    def __call__(self, agent: Any, inputs: Any, clock: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        """What the script carries as the state, and wipes between episodes, here counts the episode's steps."""
        age = clock.flatten(1)[:, 0]
        self.has_cut |= bool(age.max() >= self.length)
        states, previous = agent.initial_state(len(age))[None], torch.zeros_like(inputs.previous)[None]
        if older := min(int(age.max()), self.length - 1):
            goes_on = age > 0  # or else all of that env's windows start anew
            states = torch.cat([states, torch.where(goes_on[:, None, None], self.states[:older], states)])
            previous = torch.cat([previous, self.previous(agent.spaces, inputs.previous)[:older] * goes_on[:, None]])
        windows = len(states)
        inputs = tree_map_only(Tensor, lambda x: _repeat(x, windows), inputs)._replace(previous=previous.flatten(0, 1))
        with _sharing_images(agent, len(age), windows):
            actions, states = self.act(agent, inputs, states.flatten(0, 1), explore)
        self.actions, self.states = actions.unflatten(0, (windows, -1)), states.unflatten(0, (windows, -1))
        return self.actions[-1], clock + 1

    def previous(self, spaces: Any, real: Tensor) -> Tensor:
        """Each window's `Inputs.previous` [W, N, ...]. What it holds besides the action, such as a reward, stays."""
        if self.real_actions:
            return real.expand(len(self.actions), *real.shape)
        actions = spaces.env_action(self.actions.flatten(0, 1))
        own = real.new_tensor(spaces.previous(actions, np.zeros(len(actions)))).unflatten(0, self.actions.shape[:2])
        return torch.where(own == own[-1], real, own)


def _repeat(x: Tensor, times: int) -> Tensor:
    return x.expand(times, *x.shape).flatten(0, 1)


def _sharing_images(agent: Any, n: int, windows: int) -> ExitStack:
    """All windows of an env see the same picture, so it is convolved once."""
    hooks = ExitStack()
    for cnn in getattr(getattr(agent, "encoder", None), "cnns", []):
        hooks.enter_context(cnn.register_forward_pre_hook(lambda _, given: (given[0][:n], *given[1:])))
        hooks.enter_context(cnn.register_forward_hook(lambda _, given, code: _repeat(code, windows)))
    return hooks
