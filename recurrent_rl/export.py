"""Exports a checkpoint's greedy policy to ONNX, with the normaliser and the action's scaling inside.

    recurrent-rl-export runs/NAME/checkpoint.pt policy.onnx

Every input and output has a first axis for the batch. The command prints their names, types and shapes.
It first runs the graph beside the script's own policy, and writes nothing if they differ.
"""

import contextlib
import importlib
import importlib.util
import io
import logging
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import tyro
from torch import Tensor, nn

from recurrent_rl.runs import _SCRIPTS

_EPISODE_LENGTHS = [1, 3, 8, 20]  # of the made-up episodes on which the graph is checked
_TOLERANCE = 1e-3


class _Trial(NamedTuple):
    """What a policy was given and what it did. The first axis is over steps, which the graph takes as a batch."""

    from_env: dict[str, Tensor]  # the inputs of the whole graph, by name
    inputs: Any  # the script's `Inputs`, which its `Spaces` made of them
    agent_action: Tensor
    action: Tensor
    next_state: Tensor


def _columns(part: Any, x: Tensor) -> Tensor:
    """The script's `Part.flatten`, in operations that ONNX has."""
    x = x.reshape(x.shape[0], -1)
    if part.kind == "category":
        entry = np.arange(len(part.sizes)).repeat(part.sizes)
        return (x.long()[:, torch.tensor(entry)] == torch.tensor(part.values)).float()
    if part.kind == "grid":
        return (x.long()[..., None] // 2 ** torch.arange(7, -1, -1) % 2).flatten(1).float()
    if part.kind == "image" and part.low:
        return (x.float() - part.low[0]) * (255 / (part.high[0] - part.low[0]))
    return x.float()


def _leaf_name(part: Any) -> str:
    return ".".join(["observation", *map(str, part.path)])


class _Network(nn.Module):
    """One step of a greedy policy, from the fields of the script's `Inputs` to the agent's own action."""

    def __init__(self, agent: Any, trial: _Trial) -> None:
        super().__init__()
        self.agent, self.make_inputs = agent, type(trial.inputs)
        self.register_buffer("initial", agent.initial_state(1))
        self.empty = {name: x[:1] for name, x in trial.inputs._asdict().items() if not x.numel()}
        self.examples = {name: x for name, x in trial.inputs._asdict().items() if x.numel()}
        self.examples |= {name: trial.from_env[name] for name in ("episode_start", "state")}

    def forward(self, *values: Tensor) -> tuple[Tensor, Tensor]:
        given = dict(zip(self.examples, values, strict=True))
        start = given["episode_start"].view(-1, *[1] * (given["state"].ndim - 1))
        state = torch.where(start, self.get_buffer("initial"), given["state"])
        action, state = self.agent.act(self.inputs(given), state)
        return self.env_action(action), state

    def inputs(self, given: dict[str, Tensor]) -> Any:
        n = given["state"].shape[0]
        fields = given | {name: x.expand(n, *x.shape[1:]) for name, x in self.empty.items()}
        return self.make_inputs(*(fields[name] for name in self.make_inputs._fields))

    def env_action(self, action: Tensor) -> Tensor:
        return action


class _Step(_Network):
    """From the env's observation to the env's action. `Spaces` is numpy, so its steps are restated on its tables."""

    def __init__(self, agent: Any, trial: _Trial) -> None:
        super().__init__(agent, trial)
        self.examples = trial.from_env

    def inputs(self, given: dict[str, Tensor]) -> Any:
        start, vectors, images = given["episode_start"], list[Tensor](), list[Tensor]()
        for part in self.agent.spaces.parts:
            x = given[_leaf_name(part)]
            if part.origin:
                x = x.double() - torch.tensor(part.origin, dtype=torch.float64).view(part.shape)
            (images if part.kind == "image" else vectors).append(_columns(part, x))
        nothing = start.float()[:, None][:, :0]
        fields = [torch.cat(x, 1) if x else nothing for x in (vectors, images)]
        fields.append(torch.where(start[:, None], 0, self.previous(given)))
        if "mask" in self.make_inputs._fields:
            fields.append(self.mask(given))
        return self.make_inputs(*fields)

    def env_action(self, action: Tensor) -> Tensor:
        spaces = self.agent.spaces
        origin, unit, low, high = (
            torch.tensor(x).double() for x in (spaces.origin, spaces.unit, spaces.low, spaces.high)
        )
        action = (origin + unit * action.double()).maximum(low).minimum(high)
        action = action if spaces.action.is_float else action.round()
        return action.to(self.examples["previous_action"].dtype).reshape(-1, *spaces.action.shape)

    def previous(self, given: dict[str, Tensor]) -> Tensor:
        spaces = self.agent.spaces
        action = given["previous_action"]
        if spaces.action.kind == "real":  # in float64, or bounds far from 0 would swallow it
            action = action.reshape(action.shape[0], -1).double() - torch.tensor(spaces.origin)
            action = (action / torch.tensor(spaces.unit)).float().clamp(-10, 10)
        else:
            action = _columns(spaces.action, action)
        previous = torch.cat([torch.ones_like(action[:, :1]), action], 1) * spaces.prev_action
        if spaces.prev_reward:
            reward = given["previous_reward"][:, None]
            previous = torch.cat([previous, reward.sign() * reward.abs().log1p()], 1)
        return previous

    def mask(self, given: dict[str, Tensor]) -> Tensor:
        choices = torch.tensor(self.agent.spaces.choices)  # [K, M]
        if "action_mask" not in given:
            return choices[None]
        return given["action_mask"][:, choices.flatten().cumsum(0).view_as(choices) - 1] & choices


def _sample(part: Any, rng: np.random.Generator) -> np.ndarray:
    """A value of one leaf. Numbers come in many sizes, since a fork may treat only large or small ones differently."""
    low, high = np.array(part.low or 0), np.array(part.high or 255)
    size = int(np.prod(part.shape))
    if part.kind == "real":
        x = np.add(part.origin or 0, rng.normal(size=size) * 10 ** rng.uniform(-1, 2, size)).clip(low, high)
    elif part.is_float:
        x = rng.uniform(low, high, size)
    else:
        x = rng.integers(low, high, size, endpoint=True)
    return x.astype(part.dtype).reshape(part.shape)


def _sample_step(spaces: Any, rng: np.random.Generator) -> dict[str, Any]:
    """What an env might give. The previous action is drawn too, since a greedy policy may never take some."""
    given: dict[str, Any] = {_leaf_name(part): _sample(part, rng) for part in spaces.parts}
    given["previous_action"] = _sample(spaces.action, rng)
    if spaces.prev_reward:
        given["previous_reward"] = np.float32(rng.normal() * 10 ** rng.uniform(-1, 2))
    if spaces.masked:
        factors = [rng.permutation(size) <= rng.integers(size) for size in spaces.action.sizes]  # none is empty
        given["action_mask"] = np.concatenate(factors)
    return given


def _observation(parts: list[Any], given: dict[str, Any]) -> Any:
    """The leaves in their places. A dict with the keys 0, 1, ... stands for a tuple."""
    root: dict[Any, Any] = {}
    for part in parts:
        node, keys = root, ["observation", *part.path]
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = given[_leaf_name(part)]
    return root["observation"]


def _try_policy(policy: Any) -> _Trial:
    """Plays made-up episodes through the script's own `Policy`, and so through its own `Spaces`."""
    rng, agent = np.random.default_rng(0), policy.agent
    act, calls, steps = agent.act, [], []

    def act_and_note(inputs: Any, *rest: Any, **named: Any) -> tuple[Tensor, Tensor]:
        action, state = act(inputs, *rest, **named)
        calls.append((type(inputs)(*(x[0] for x in inputs)), action[0]))
        return action, state

    for t in (t for length in _EPISODE_LENGTHS for t in range(length)):
        # At an episode's start the state and the previous action are stale, and the graph must ignore them.
        given = _sample_step(agent.spaces, rng)
        given.update(episode_start=t == 0, state=policy.state[0])
        policy.action = given["previous_action"][None]
        if t == 0:
            policy.reset()
        obs = _observation(agent.spaces.parts, given)
        with mock.patch.object(agent, "act", act_and_note):
            action = policy(obs, given.get("previous_reward"), given.get("action_mask"))
        steps.append(_Trial(given, *calls[-1], action, policy.state[0]))
    return torch.utils.data.default_collate(steps)


def _differ(ours: Any, theirs: Any, scale: Any = 1.0) -> bool:
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    return ours.shape != theirs.shape or not (np.abs(ours - theirs) <= _TOLERANCE * scale).all()


def _action_scale(spaces: Any) -> np.ndarray:
    return np.abs(spaces.unit).reshape(spaces.action.shape)


def _spaces_mismatch(step: _Step, trial: _Trial) -> str | None:
    """Checked apart from the network, whose greedy action may hide a difference that other inputs would show."""
    spaces, rng = step.agent.spaces, np.random.default_rng(0)
    shape = trial.agent_action.shape
    actions = rng.normal(size=shape) if spaces.action.kind == "real" else rng.integers(spaces.action.sizes, size=shape)
    tried = torch.tensor(actions).to(trial.agent_action.dtype)
    try:
        inputs, env_actions = step.inputs(trial.from_env), step.env_action(tried)
    except (AttributeError, TypeError, RuntimeError) as error:
        return f"`Spaces` or `Inputs` has another form ({error})"
    for name, ours, theirs in zip(inputs._fields, inputs, trial.inputs, strict=True):
        ours = ours.expand_as(theirs) if ours.shape[1:] == theirs.shape[1:] else ours  # a constant mask has one row
        if _differ(ours, theirs, 1 + theirs.double().abs().numpy()):
            return f"policy makes another `Inputs.{name}`"
    if _differ(env_actions, spaces.env_action(tried), _action_scale(spaces)):
        return "`Spaces.env_action` gives other actions"
    return None


def _check_graph(program: Any, step: _Network, trial: _Trial) -> None:
    """Runs the graph itself, since tracing freezes whatever Python decides or remembers."""
    from onnx.reference import ReferenceEvaluator

    feed = {name: x.numpy() for name, x in step.examples.items()}
    with np.errstate(all="ignore"):  # its sigmoid works out both branches
        action, state = ReferenceEvaluator(program.model_proto).run(None, feed)
    if _differ(state, trial.next_state, 1 + trial.next_state.abs().numpy()):
        raise SystemExit("error: the graph's next state is not the policy's, so nothing was written")
    if isinstance(step, _Step):
        is_wrong = _differ(action, trial.action, _action_scale(step.agent.spaces))
    else:
        is_wrong = _differ(action, trial.agent_action)
    if is_wrong:
        raise SystemExit("error: the graph's actions are not the policy's, so nothing was written")


def _trace(step: _Network) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return torch.onnx.export(
            step.eval(),
            tuple(x[:2].clone() for x in step.examples.values()),
            input_names=list(step.examples),
            output_names=["action", "next_state"],
            dynamic_shapes=(tuple({0: "batch"} for _ in step.examples),),
            dynamo=True,
        )


def _script_for(checkpoint: Path, fork: Path | None) -> ModuleType:
    """A checkpoint can only choose among the four scripts. Any other code runs because the user named it."""
    if fork:
        if not fork.is_file() or not (spec := importlib.util.spec_from_file_location("fork", fork)) or not spec.loader:
            raise SystemExit(f"error: --script {fork} is no Python file")
        sys.modules["fork"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    try:
        algorithm = torch.load(checkpoint, map_location="cpu", weights_only=True)["algorithm"]
    except Exception:  # `load_agent` says what is wrong with the file
        algorithm = _SCRIPTS[0]
    if algorithm not in _SCRIPTS:
        raise SystemExit(f"error: {checkpoint} is from the fork {algorithm!r}: name its file with --script")
    return importlib.import_module(algorithm)


def export(checkpoint: Path, out: Path, /, script: Path | None = None, network_only: bool = False) -> None:
    """Checks the graph against the policy, then writes it.

    Args:
        checkpoint: a run's checkpoint.pt or best.pt
        out: the ONNX file to write
        script: the fork that wrote the checkpoint, if it is not one of the four scripts
        network_only: leave `Spaces` out, so that the graph goes between `Spaces.inputs` and `Spaces.env_action`
    """
    if not importlib.util.find_spec("onnxscript"):
        raise SystemExit("error: exporting needs onnx and onnxscript: pip install onnx onnxscript")
    if out.suffix == ".pt":
        raise SystemExit(f"error: {out} is named like a checkpoint: give the ONNX file another name")
    module = _script_for(checkpoint, script)
    try:
        policy = module.load_agent(checkpoint)
        agent = policy.agent.eval()
        trial = _try_policy(policy)
    except module.RunError as error:
        raise SystemExit(f"error: {error}") from None
    step = _Network(agent, trial) if network_only else _Step(agent, trial)
    if isinstance(step, _Step) and (mismatch := _spaces_mismatch(step, trial)):
        raise SystemExit(
            f"error: the graph would not be this policy, so nothing was written: the script's {mismatch}. "
            "Move that change into `Agent` or an env wrapper, or export with --network-only"
        )
    try:
        program = _trace(step)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SystemExit(f"error: torch cannot turn `Agent.act` into ONNX: {cause}") from None
    _check_graph(program, step, trial)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        program.save(out, external_data=False)
    except OSError as error:
        raise SystemExit(f"error: cannot write {out}: {error}") from None
    print(f"the graph acted as the policy of {script or module.__name__} did on {len(trial.action)} made-up steps")
    print(f"wrote {out}, which gives action and next_state from:")
    for name, x in step.examples.items():
        print(f"  {name}: {str(x.dtype).removeprefix('torch.')} [{', '.join(['batch', *map(str, x.shape[1:])])}]")


def main() -> None:
    tyro.cli(export, description=__doc__)


if __name__ == "__main__":
    main()
