"""Ways to drive a script that do not depend on which script it is."""

import dataclasses
import importlib.util
import inspect
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recurrent_rl.audit import envs

ROOT = Path(__file__).parents[2]  # the checkout, or the folder that the scripts are installed in
SCRIPTS = ["ppo_lstm", "ppo_lstm_masked", "ppo_lstm_wholeseq", "dqn_lstm_episodic"]

# `audit` marks a check that holds in any algorithm, and `textbook` one that a fork may change on purpose.
only, audit, textbook = pytest.mark.only, pytest.mark.audit, pytest.mark.audit(textbook=True)


@cache
def load(path):
    """Imports a script from anywhere, under any file name."""
    path = Path(path).expanduser().resolve()
    if path.stem in SCRIPTS and (found := importlib.util.find_spec(path.stem)) and Path(found.origin).resolve() == path:
        return importlib.import_module(path.stem)
    sys.path.append(str(path.parent))
    loader = importlib.machinery.SourceFileLoader(f"fork_{len(sys.modules)}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    sys.modules[loader.name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def flags_of(script):
    return {field.name for field in dataclasses.fields(script.Args)}


def traits(script):
    """What kind of script this is, from what it holds and not from its name."""
    found = {"current"} if "keep_outputs" in flags_of(script) else set()  # and not a fork of the first release
    found |= {"sample"} if script.__name__ in (SCRIPTS[0], SCRIPTS[3]) else set()  # for slow tests of shared code
    found |= {trait for trait, flag in [("whiten", "whiten"), ("steady", "steady_aux")] if flag in flags_of(script)}
    found |= {"chrono"} if "args.gate_horizon" in inspect.getsource(script) else set()
    if "buffer_size" in flags_of(script) or hasattr(script, "Replay"):
        return found | {"dqn", "masks"}
    masks = hasattr(script, "find_masks") or "mask" in getattr(getattr(script, "Inputs", None), "_fields", ())
    return found | {"ppo", "truncated" if "bptt_len" in flags_of(script) else "wholeseq", *(["masks"] if masks else [])}


def original(script):
    found = traits(script)
    index = 3 if "dqn" in found else 1 if "masks" in found else 2 if "wholeseq" in found else 0
    return load(ROOT / f"{SCRIPTS[index]}.py")


def tiny(script, env="Counter", env_kwargs=None, ppo=(), dqn=(), **flags):
    """Flags for a run that takes a fraction of a second. `ppo` and `dqn` hold flags for that kind only."""
    env_id = f"{envs.__name__}:audit/{env}-v0" if hasattr(envs, env) else env if "-v" in env else f"envs:{env}-v0"
    common = dict(env_id=env_id, env_kwargs=env_kwargs or {}, cuda=False)
    common |= dict(num_envs=3, total_timesteps=120, lstm_size=16, eval_episodes=0)
    own = dict(num_steps=8, num_minibatches=2, update_epochs=2) | dict(ppo)
    if "dqn" in traits(script):
        own = dict(buffer_size=600, learning_starts=20, train_frequency=12, batch_size=8, iteration_steps=24) | dict(
            dqn
        )
    return common | own | flags


def scalars(folder):
    """{tag: {step: value}} from a run folder."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a["agent"].values(), b["agent"].values(), strict=True))


def spy(monkeypatch, owner, name):
    """Records (arguments, result) of each call."""
    calls, function = [], getattr(owner, name)

    def wrapper(*args, **kwargs):
        calls.append((args, result := function(*args, **kwargs)))
        return result

    wrapper.__wrapped__ = function
    monkeypatch.setattr(owner, name, wrapper)
    return calls


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=10 * tolerance)


def tags(inputs):
    """The tag of each step of a Counter env."""
    return inputs.vector[..., 1]


class Lab:
    """A script's parts, put together by hand. `stir` makes the weights large, so that a wrong state shows."""

    def __init__(self, script, stir=True, **flags):
        torch.manual_seed(0)
        script.np.random.seed(0)
        self.script, self.args = script, script.Args(**tiny(script, **flags))
        self.agent = script.Agent(script.read_spaces(self.args), self.args)
        for parameter in self.agent.parameters() if stir else []:
            parameter.data.normal_(0, 0.3)
        self.runner = script.Runner(script.make_envs(self.args), self.agent, 0)
        self.replay = script.Replay(self.agent, self.args) if "dqn" in traits(script) else None
        self.seen, step = [self.runner.inputs], self.runner.step

        def record(*args):
            result = step(*args)
            self.seen.append(self.runner.inputs)
            return result

        self.runner.step = record

    def collect(self, steps=8, epsilon=0.5):
        if self.replay is None:
            self.rollout = self.script.collect(self.agent, self.runner, steps)
            return self.rollout
        noise = self.agent.actor.noise(self.args.num_envs, self.args.explore_len)
        for _ in range(steps):
            self.script.collect(self.agent, self.runner, self.replay, next(noise), epsilon)

    def sample(self, beta=1.0):
        return self.replay.sample(beta, torch.device("cpu"))[0]

    def batches(self):
        """What learning would be given: an epoch of the last rollout, or some draws from the replay."""
        if self.replay:
            return [self.sample() for _ in range(10)]
        batch = self.script.make_batch(self.rollout, self.args)
        return [self.script.gather(batch, index) for index in self.script.make_minibatches(batch.valid, self.args)]

    def loss(self, batch, **flags):
        """The loss, its logged means, its third result and its gradient."""
        function = self.script.dqn_loss if self.replay else self.script.ppo_loss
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

    def mask(self, inputs):
        """The actor's argument for the mask, in the scripts that have one."""
        return [inputs.mask] if "masks" in traits(self.script) else []

    def value(self, features, inputs):
        return (
            self.agent.value(features, inputs) if hasattr(self.agent, "value") else self.agent.critic(features)[..., 0]
        )

    def learned_features(self, batch):
        """The features that the loss works from."""
        return self.output_of(self.agent, batch)[1]

    @torch.no_grad()
    def reference(self, agent=None):
        """{tag: features} from a plain loop over all that was seen, with a new state wherever the counter shows 0."""
        agent, found = agent or self.agent, {}
        for env in range(self.args.num_envs):
            for inputs in self.seen:
                one = type(inputs)(*(x[env : env + 1].clone() for x in inputs))
                if one.vector[0, 0] == 0:
                    state, one = agent.initial_state(1), one._replace(previous=torch.zeros_like(one.previous))
                features, state = agent.step(one, state)
                found[tags(one).item()] = features[0]
        return found
