"""A script's parts, put together by hand. `Lab` knows how to call a full script, and `ShortLab` a short one."""

import copy
import dataclasses
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map

from recurrent_rl.audit.marks import audit, only, textbook
from recurrent_rl.audit.scripts import ROOT, SCRIPTS, flags_of, load, traits
from recurrent_rl.audit.settings import tiny
from recurrent_rl.audit.tools import checkpoint, close, same_weights, scalars, spy, tags

# All that a test needs can be imported from here.
__all__ = ["ROOT", "SCRIPTS", "Lab", "audit", "flags_of", "load", "only", "textbook", "tiny", "traits"]
__all__ += ["checkpoint", "close", "same_weights", "scalars", "spy", "tags"]

_LAYERS = (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.RNNBase, nn.RNNCellBase)


@torch.no_grad()
def _stir(agent):
    for module in agent.modules():
        for parameter in module.parameters(recurse=False):
            noise = torch.empty_like(parameter).normal_(0, 0.3)
            is_free = isinstance(module, _LAYERS) or not parameter.any()
            parameter.copy_(noise if is_free else parameter * noise.exp())  # a fork may rely on its own one's sign


class Lab:
    """`stir` makes the weights large, so that a wrong state shows."""

    def __new__(cls, script, *args, **flags):
        return super().__new__(ShortLab if "short" in traits(script) else cls)

    def __init__(self, script, stir=True, **flags):
        torch.manual_seed(0)
        np.random.seed(0)
        self.script, self.args = script, script.Args(**tiny(script, **flags))
        self.is_dqn, self.has_masks = "dqn" in traits(script), "masks" in traits(script)
        self.build(_stir if stir else lambda agent: None)
        self.first_state = self.runner.state[:1].clone()
        self.seen, step = [self.runner.inputs], self.runner.step

        def record(*args):
            result = step(*args)
            self.seen.append(self.runner.inputs)
            return result

        self.runner.step = record

    # ---- What differs between the two sizes ----

    def build(self, stir):
        script = self.script
        self.agent = script.Agent(script.read_spaces(self.args), self.args)
        stir(self.agent)
        self.runner = script.Runner(script.make_envs(self.args), self.agent, 0)
        self.replay = script.Replay(self.agent, self.args) if self.is_dqn else None
        self.target = self.agent.target if self.is_dqn else None

    def networks(self):
        """The first arguments of the loss and of `update`."""
        return [self.agent]

    def noise(self):
        return self.agent.actor.noise(self.args.num_envs, getattr(self.args, "explore_len", 1))

    def choice(self, index):
        """The same discrete action for each env."""
        return torch.full((self.args.num_envs, 1), index)

    def make_batch(self, rollout):
        return self.script.make_batch(rollout, self.args)

    def heads(self, agent):
        """What holds DQN's `advantage` and `value`."""
        return agent.actor

    def policy_head(self):
        return self.agent.actor.net

    def score(self, features, inputs, action):
        """The action's log-probability, and the policy's entropy."""
        return self.agent.actor.score(features, *self.mask(inputs), action)

    def greedy(self, features, inputs):
        return self.agent.actor.act(features, *self.mask(inputs))

    def q_method(self, agent):
        """The object and the name of the method that gives Q-values."""
        return agent.actor, "forward"

    def priorities(self):
        return self.replay.arrays["priority"]

    def move_target(self, tau):
        self.script.update_target(self.agent, tau)

    # ---- What they share ----

    def collect(self, steps=8, epsilon=0.5):
        if not self.is_dqn:
            self.rollout = self.script.collect(self.agent, self.runner, steps)
            return self.rollout
        noise = self.noise()
        for _ in range(steps):
            self.script.collect(self.agent, self.runner, self.replay, next(noise), epsilon)

    def sample(self, beta=1.0):
        return self.replay.sample(beta, torch.device("cpu"))[0]

    def batches(self):
        """What learning would be given: an epoch of the last rollout, or some draws from the replay."""
        if self.is_dqn:
            return [self.sample() for _ in range(10)]
        batch = self.make_batch(self.rollout)
        return [self.script.gather(batch, index) for index in self.script.make_minibatches(batch.valid, self.args)]

    def update(self, optimizer, beta=1.0):
        data = [self.replay, beta] if self.is_dqn else [self.make_batch(self.rollout)]
        return self.script.update(*self.networks(), optimizer, *data, self.args)

    def loss(self, batch, **flags):
        """The loss, its logged means, its third result and its gradient."""
        function = self.script.dqn_loss if self.is_dqn else self.script.ppo_loss
        loss, means, third = function(*self.networks(), batch, dataclasses.replace(self.args, **flags))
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

    def mask(self, inputs):
        """The argument for the mask, in the scripts that have one."""
        return [inputs.mask] if self.has_masks else []

    def value(self, features, inputs):
        if hasattr(self.agent, "value"):
            return self.agent.value(features, inputs)
        return self.agent.critic(features)[..., 0]

    def q_values(self, agent, features, inputs):
        return getattr(*self.q_method(agent))(features, *self.mask(inputs))

    def features(self, inputs=None):
        """Those of the runner's next step, or of other inputs in its place."""
        return self.agent.step(self.runner.inputs if inputs is None else inputs, self.runner.state)[0]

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
                one = type(inputs)(*(x[env : env + 1].clone() for x in inputs))
                if one.vector[0, 0] == 0:
                    state, one = self.first_state.clone(), one._replace(previous=torch.zeros_like(one.previous))
                features, state = agent.step(one, state)
                found[tags(one).item()] = features[0]
        return found


class ShortLab(Lab):
    def build(self, stir):
        script, args = self.script, self.args
        if self.is_dqn and args.episodic_update_len is None:  # a window that long holds any episode whole
            args.episodic_update_len = args.buffer_size
        envs = gym.vector.SyncVectorEnv([lambda: script.make_env(args.env_id, **args.env_kwargs)] * args.num_envs)
        self.agent = script.Agent(envs.single_observation_space, envs.single_action_space, args)
        stir(self.agent)
        self.replay = self.target = None
        if self.is_dqn:
            self.replay, self.target = script.Replay(args), copy.deepcopy(self.agent).requires_grad_(False)
            self.target.normaliser = self.agent.normaliser
            stir(self.target)
        torch.manual_seed(0)  # the runner draws the envs' seed
        self.runner = script.Runner(envs, self.agent, args)

    def networks(self):
        return [self.agent, self.target] if self.is_dqn else [self.agent]

    def noise(self):
        while True:
            yield torch.rand(self.args.num_envs, 2)

    def choice(self, index):
        return torch.full((self.args.num_envs,), index)

    def make_batch(self, rollout):
        statistics = [copy.deepcopy(self.agent.change_normaliser)] if hasattr(self.agent, "change_normaliser") else []
        return self.script.make_batch(rollout, self.args, *statistics)

    def heads(self, agent):
        return agent

    def policy_head(self):
        return self.agent.actor

    def score(self, features, inputs, action):
        policy = self.agent.policy(features, *self.mask(inputs))
        return policy.log_prob(action), policy.entropy()

    def greedy(self, features, inputs):
        return self.agent.policy(features, *self.mask(inputs)).mode

    def q_method(self, agent):
        return agent, "q_values"

    def priorities(self):
        return self.replay.priority

    def move_target(self, tau):
        self.args.tau = tau
        self.collect()
        self.update(torch.optim.SGD(self.trained(), lr=0))
