"""A script's parts, put together by hand."""

import copy
import dataclasses
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map

from recurrent_rl import SCRIPTS
from recurrent_rl.audit.marks import audit, only, textbook
from recurrent_rl.audit.scripts import ROOT, flags_of, load, traits
from recurrent_rl.audit.settings import tiny
from recurrent_rl.audit.tools import checkpoint, close, same_weights, scalars, spy, tags

# All that a test needs can be imported from here.
__all__ = ["ROOT", "SCRIPTS", "Lab", "audit", "flags_of", "load", "only", "textbook", "tiny", "traits"]
__all__ += ["checkpoint", "close", "same_weights", "scalars", "spy", "tags"]

_LAYERS = (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.RNNBase, nn.RNNCellBase)


@torch.no_grad()
def _stir(agent):
    for module in agent.modules():
        if hasattr(module, "advantage") and hasattr(module, "compress"):  # large weights would give huge Q-values
            module.compress.fill_(False)
        for parameter in module.parameters(recurse=False):
            noise = torch.empty_like(parameter).normal_(0, 0.3)
            is_free = isinstance(module, _LAYERS) or not parameter.any()
            parameter.copy_(noise if is_free else parameter * noise.exp())  # a fork may rely on its own one's sign


class Lab:
    """An agent, its runner and, for DQN, its replay. `stir` makes the weights large, so that a wrong state shows."""

    def __init__(self, script, stir=True, **flags):
        self.script, self.args = script, script.Args(**tiny(script, **flags))
        self.is_dqn = "dqn" in traits(script)
        spaces = script.read_spaces(self.args)
        seed = script.seed_everything(self.args.seed)
        self.agent = script.Agent(spaces, self.args)
        if stir:
            _stir(self.agent)
        self.cleanup = ExitStack()
        envs = self.cleanup.enter_context(script.open_envs(self.args, seed))
        self.runner = script.Runner(envs, self.agent, seed)
        self.replay = script.Replay(self.agent, self.args) if self.is_dqn else None
        self.target = self.agent.target if self.is_dqn else None
        self.first_state = self.runner.state[:1].clone()
        self.seen, step = [self.runner.inputs], self.runner.step

        def record(*args):
            result = step(*args)
            self.seen.append(self.runner.inputs)
            return result

        self.runner.step = record

    def choice(self, index):
        """The same discrete action for each env."""
        return torch.full((self.args.num_envs, 1), index)

    def collect(self, steps=8, epsilon=0.5):
        if not self.is_dqn:
            self.rollout = self.script.collect(self.agent, self.runner, steps)
            return self.rollout
        factors, choices = self.agent.actor.allowed.shape
        for _ in range(steps):
            noise = self.script.RANDOM.random((self.args.num_envs, factors, 1 + choices))
            self.script.collect(self.agent, self.runner, self.replay, noise, epsilon)

    def sample(self):
        return self.replay.sample()

    def make_batch(self, rollout):
        return self.script.add_targets(rollout, self.args)

    def batches(self):
        """What learning would be given: an epoch of the last rollout, or some draws from the replay."""
        if self.is_dqn:
            return [self.sample() for _ in range(10)]
        batch = self.make_batch(self.rollout)
        return [self.script.gather(batch, index) for index in self.script.make_minibatches(batch.valid, self.args)]

    def update(self, optimizer):
        data = self.replay if self.is_dqn else self.make_batch(self.rollout)
        return self.script.update(self.agent, optimizer, data, self.args)

    def loss(self, batch, **flags):
        """The loss, its logged means, its third result and its gradient."""
        function = self.script.dqn_loss if self.is_dqn else self.script.ppo_loss
        loss, means, third = function(self.agent, batch, dataclasses.replace(self.args, **flags))
        return loss, means, third, self.gradient(loss)

    def trained(self):
        return [p for p in self.agent.parameters() if p.requires_grad]

    def gradient(self, loss):
        parts = torch.autograd.grad(loss, self.trained(), retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def output_of(self, module, batch, **flags):
        """The loss, and what `module` gave on the way to it."""
        outputs = []
        with module.register_forward_hook(lambda module, args, output: outputs.append(output)):
            loss = self.loss(batch, **flags)[0]
        return loss, outputs[0]

    def features(self, inputs=None):
        """Those of the runner's next step, or of other inputs in its place."""
        return self.agent.step(self.runner.inputs if inputs is None else inputs, self.runner.state.clone())[0]

    def learned_features(self, batch):
        """The features that the loss works from."""
        return self.output_of(self.agent, batch)[1]

    def draws(self, n):
        """A rollout of two steps in which n envs all stand where the first env does, and stay there."""

        def repeat(x):
            is_for_each_env = isinstance(x, torch.Tensor | np.ndarray) and x.shape[:1] == (self.args.num_envs,)
            return x[np.zeros(n, int)] if is_for_each_env else x

        runner = copy.copy(self.runner)
        vars(runner).update(tree_map(repeat, vars(runner)))
        outcome = tree_map(repeat, self.runner.step(self.collect(1).action[0], self.runner.state))
        runner.envs, runner.step = SimpleNamespace(num_envs=n), lambda *_: outcome
        return self.script.collect(self.agent, runner, 2)

    @torch.no_grad()
    def reference(self, agent=None):
        """{tag: features} from a plain loop over all that was seen, with a new state wherever the counter shows 0."""
        agent, found = agent or self.agent, {}
        for env in range(self.args.num_envs):
            for inputs in self.seen:
                one = tree_map(lambda x, env=env: x[env : env + 1].clone(), inputs)
                if one.vector[0, 0] == 0:
                    state, one = self.first_state.clone(), one._replace(previous=torch.zeros_like(one.previous))
                features, state = agent.step(one, state)
                found[tags(one).item()] = features[0]
        return found
