"""Exports a checkpoint's greedy policy to ONNX, with the normaliser and the action's scaling inside.

    recurrent-rl-export runs/NAME/checkpoint.pt policy.onnx

Every input and output has a first axis for the batch. The command prints their names, types and shapes.
It first runs the graph beside the script's own policy, and writes nothing if they differ.
"""

import contextlib
import importlib.util
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from recurrent_rl.graphs import Network, Step
from recurrent_rl.loading import find_checkpoint, find_script
from recurrent_rl.trials import Trial, try_policy

_TOLERANCE = 1e-3


def _differ(ours: Any, theirs: Any, scale: Any = 1.0) -> bool:
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    return ours.shape != theirs.shape or not (np.abs(ours - theirs) <= _TOLERANCE * scale).all()


def _action_scale(spaces: Any) -> np.ndarray:
    return np.abs(spaces.unit).reshape(spaces.action.shape)


def _spaces_mismatch(step: Step, trial: Trial) -> str | None:
    """Checked apart from the network, whose greedy action may hide a difference that other inputs would show."""
    spaces, rng = step.agent.spaces, np.random.default_rng(0)
    shape = trial.agent_action.shape
    actions = rng.normal(size=shape) if spaces.action.kind == "real" else rng.integers(spaces.action.sizes, size=shape)
    tried = torch.tensor(actions).to(trial.agent_action.dtype)
    try:
        inputs, env_actions = step.inputs(trial.from_env), step.env_action(tried)
    except (AttributeError, IndexError, TypeError, RuntimeError) as error:
        return f"`Spaces` or `Inputs` has another form ({error})"
    for name, theirs in trial.inputs.items():
        if theirs.numel() and _differ(inputs.get(name, []), theirs, 1 + theirs.double().abs().numpy()):
            return f"policy makes another `Inputs.{name}`"
    if _differ(env_actions, spaces.env_action(tried), _action_scale(spaces)):
        return "`Spaces.env_action` gives other actions"
    return None


def _check_graph(program: Any, step: Network, trial: Trial) -> None:
    """Runs the graph itself, since tracing freezes whatever Python decides or remembers."""
    from onnx.reference import ReferenceEvaluator

    feed = {name: x.numpy() for name, x in step.examples.items()}
    with np.errstate(all="ignore"):  # its sigmoid works out both branches
        action, state = ReferenceEvaluator(program.model_proto).run(None, feed)
    if _differ(state, trial.next_state, 1 + trial.next_state.abs().numpy()):
        raise SystemExit("error: the graph's next state is not the policy's, so nothing was written")
    if isinstance(step, Step):
        is_wrong = _differ(action, trial.action, _action_scale(step.agent.spaces))
    else:
        is_wrong = _differ(action, trial.agent_action)
    if is_wrong:
        raise SystemExit("error: the graph's actions are not the policy's, so nothing was written")


def _trace(step: Network) -> Any:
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


def export(checkpoint: Path, out: Path, /, script: Path | None = None, network_only: bool = False) -> None:
    """Checks the graph against the policy, then writes it.

    Args:
        checkpoint: a run's folder, or its checkpoint.pt or best.pt
        out: the ONNX file to write
        script: the fork that wrote the checkpoint, or the run's own copy of it
        network_only: leave `Spaces` out, so that the graph goes between `Spaces.inputs` and `Spaces.env_action`
    """
    if not importlib.util.find_spec("onnxscript"):
        raise SystemExit("error: exporting needs onnx and onnxscript: pip install onnx 'onnxscript>=0.6'")
    if out.suffix == ".pt":
        raise SystemExit(f"error: {out} is named like a checkpoint: give the ONNX file another name")
    checkpoint, out = find_checkpoint(checkpoint), out.expanduser()
    module = find_script(checkpoint, script)
    try:
        policy = module.load_agent(checkpoint)
        trial = try_policy(module, policy)
    except module.RunError as error:
        raise SystemExit(f"error: {error}") from None
    step = (Network if network_only else Step)(module, policy.agent, trial)
    if isinstance(step, Step) and (mismatch := _spaces_mismatch(step, trial)):
        raise SystemExit(
            f"error: the graph would not be this policy, so nothing was written: the script's {mismatch}. "
            "Move that change into `Agent` or an env wrapper, or export with --network-only"
        )
    try:
        program = _trace(step)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SystemExit(f"error: torch cannot turn the policy into ONNX: {cause}") from None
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
