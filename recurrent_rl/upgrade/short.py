"""Makes a checkpoint of format 3 from a short script's agent.pt, which holds only weights."""

import importlib
import math
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor

from recurrent_rl import SCRIPTS
from recurrent_rl.upgrade.job import Job, Refusal
from recurrent_rl.upgrade.settings import convert_settings

PPO, MASKED, WHOLESEQ, DQN = SCRIPTS

# The short scripts' defaults, and what they did where the full ones had a flag.
SHARED: dict[str, Any] = dict(
    env_kwargs={},
    seed=1,
    cuda=True,
    track=False,
    run_dir=None,
    resume=None,
    evaluate=None,
    vector_mode="sync",
    torch_threads=1,
    eval_episodes=50,
    eval_interval=0,
    eval_max_steps=10_000,
    capture_video=False,
    lstm_layers=1,
    gate_horizon=100,
    slow_share=0.5,
    encoder_blocks=1,
    layer_norm=True,
    guard_inputs=True,
    centre_rewards=True,
    learning_rate=2e-3,
    anneal_lr=True,
    max_grad_norm=10.0,
)
ANY_PPO = SHARED | dict(
    total_timesteps=1e6,
    norm_memory=True,
    gamma=0.996,
    aux_coef=2.0,
    steady_aux=True,
    update_epochs=4,
    gae_lambda=0.9,
    value_horizon=3.0,
    norm_reward=True,
    reward_clip=None,
    norm_adv=True,
    adv_floor=0.03,
    clip_coef=0.2,
    clip_vloss=False,
    ent_coef=0.01,
    vf_coef=1.0,
    target_kl=None,
    noise_correlation=0.0,
    exact_noise=True,
    anneal_noise=True,
    replay_tolerance=1e-3,
)
TRUNCATED = ANY_PPO | dict(num_envs=16, num_steps=128, bptt_len=32, num_minibatches=4)
DEFAULTS = {
    PPO: TRUNCATED,
    MASKED: TRUNCATED,
    WHOLESEQ: ANY_PPO | dict(gate_horizon=1000, slow_share=1.0, num_envs=4, num_steps=1024, num_minibatches=8),
    DQN: SHARED
    | dict(
        total_timesteps=3e5,
        gamma=0.993,
        aux_coef=1.0,
        num_envs=32,
        buffer_size=300_000,
        learning_starts=None,
        train_frequency=64,
        tau=0.1,
        batch_size=32,
        episodic_update_len=16,
        burn_in=2,
        n_step=10,
        cut_targets=True,
        reward_scale=None,
        huber_delta=5.0,
        value_gain=10.0,
        start_e=1.0,
        end_e=0.02,
        exploration_fraction=0.1,
        explore_len=5,
        priority_alpha=0.6,
        priority_beta=0.4,
        iteration_steps=2048,
    ),
}
RENAMED = {
    "mix": "encoder.mix",
    "block": "encoder.blocks.0",
    "normaliser": "encoder.normaliser",
    "actor": "actor.net",
    "log_std": "actor.log_std",
    "advantage": "actor.advantage",
    "value": "actor.value",
}
UNCHANGED = ("memory", "critic", "aux", "change_normaliser", "reward_sums", "reward_units")


def from_short(
    weights: dict[str, Tensor], folder: Path, summary: dict[str, Any] | None, job: Job
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The checkpoint and the summary that the full script of version 0.3 would have written."""
    if summary is None and "env_id" not in job.env:
        raise Refusal("there is no summary.json beside it, so give the run's --env-id, and any --env-kwargs")
    if summary and job.settings:
        raise Refusal("--settings is only for a run without a summary.json")
    known = summary["args"] if summary else job.settings
    algorithm, is_guess = find_algorithm(weights, folder, known, summary is not None, job)
    script = job.script_for(algorithm)

    size = len(weights["mix.weight"])
    args: dict[str, Any] = DEFAULTS[algorithm] | {"exp_name": f"short_{algorithm}", "lstm_size": size} | known
    if unknown := sorted(job.settings.keys() - args.keys() - script.settings(script.Args()).keys()):
        raise Refusal(f"--settings has {', '.join(unknown)}, which that script has no flag for")
    args["total_timesteps"] = math.ceil(args["total_timesteps"])
    if algorithm == DQN:
        args["target_network_frequency"] = args["train_frequency"]
    args["env_id"] = args.get("env_id") or job.env["env_id"]
    env_args = job.env_args(script, convert_settings(args, script, job)[0])
    args |= {name: getattr(env_args, name) for name in job.env}
    if not summary:
        script.check_args(env_args)
        job.note(f"without a summary, settings that --settings does not give are the defaults of short/{algorithm}.py")

    has_mask = importlib.import_module(MASKED).read_spaces(env_args).masked if algorithm == DQN or is_guess else False
    if has_mask and is_guess:
        raise Refusal(f"its env has an action mask, which only one script used: give --script {MASKED} or {PPO}")
    if has_mask:
        job.note("the short DQN read no mask, nor does load_agent now; --resume and --evaluate will use the env's")
    spaces, columns = read_flat_spaces(script, env_args)
    inputs = len(weights["normaliser.mean"])
    if len(columns) != inputs:
        raise Refusal(f"it was trained on {inputs} inputs, and {args['env_id']} gives {len(columns)}")
    args["prev_reward"] = weights["mix.weight"].shape[1] > inputs + 1 + int(spaces.action.sizes.sum())

    step, speed = (summary["global_step"], summary["sps"]) if summary else progress(weights, folder)
    seconds = step / speed if speed else 0.0
    checkpoint = {
        "format_version": 3,
        "edition": "short",
        "algorithm": algorithm,
        "args": args,
        "spaces": [script.settings(part) for part in [*spaces.parts, spaces.action]],
        "masked": algorithm == MASKED,
        "agent": full_weights(weights, columns, spaces.float_size, step or args["total_timesteps"]),
        "optimizer": None,
        "global_step": step,
        "train_seconds": seconds,
    }
    if algorithm == DQN:
        job.note("a short run saved no replay or target network: the first fills up again, and the second is a copy")
    return checkpoint, summary and summary | {"args": args, "train_seconds": seconds}


def find_algorithm(
    weights: dict[str, Tensor], folder: Path, args: dict[str, Any], are_all: bool, job: Job
) -> tuple[str, bool]:
    """The script that made the run, and whether that is a guess. The three PPO scripts have the same weights."""
    if "reward_units" in weights:
        return DQN, False
    if are_all and "bptt_len" not in args:
        return WHOLESEQ, False
    if script := job.named_script:
        is_truncated = are_all or hasattr(script.Args(), "bptt_len")
        return MASKED if "mask" in script.Inputs._fields else PPO if is_truncated else WHOLESEQ, False
    for name in (PPO, MASKED, WHOLESEQ):
        if args.get("exp_name") == f"short_{name}" or f"__short_{name}__" in folder.resolve().name:
            return name, False
    if not are_all:
        job.note(f"nothing tells which PPO script made it, so it is taken for {PPO}.py; --script names another")
    return PPO, True


def leaves(space: Any, path: list[str | int]) -> list[tuple[Any, list[str | int]]]:
    """Each leaf of a space with its keys, in the order in which gymnasium flattens them."""
    if isinstance(space, gym.spaces.Dict):
        return [leaf for key in space for leaf in leaves(space[key], [*path, str(key)])]
    if isinstance(space, gym.spaces.Tuple):
        return [leaf for i, child in enumerate(space) for leaf in leaves(child, [*path, i])]
    return [(space, path)]


def read_flat_spaces(script: Any, args: Any) -> tuple[Any, list[int]]:
    """Spaces that read raw observations as `gymnasium.spaces.flatten` did, and the old column of each new one."""
    with closing(script.make_agent_env(args)) as env:
        observations, (action,) = env.observation_space, script.find_parts(env.action_space, [])
    if action.kind == "real" and np.equal(action.low, action.high).any():
        raise Refusal("an action has equal bounds, and no script shows the agent that entry as the short ones did")
    found, start = [], 0
    for space, path in leaves(observations, []):
        if not (parts := script.find_parts(space, path)):
            raise Refusal("it read text as numbers, which no script does now")
        (part,) = parts  # a picture stays a row of numbers
        if isinstance(space, gym.spaces.MultiBinary):  # a bit took one column, and not two
            part = script.Part(**script.settings(part) | {"kind": "real"})
        found.append((part, range(start, start := start + gym.spaces.flatdim(space))))
    found.sort(key=lambda pair: "float" not in pair[0].dtype)  # the scripts' order
    spaces = script.Spaces([*(part for part, _ in found), action], args, False)
    return spaces, [column for _, own in found for column in own]


def progress(weights: dict[str, Tensor], folder: Path) -> tuple[int, float]:
    """The steps and the speed of a run without a summary. PPO counted its steps; DQN's are only in its curves."""
    events = EventAccumulator(str(folder)).Reload()
    last = events.Scalars("charts/SPS")[-1] if "charts/SPS" in events.Tags()["scalars"] else None
    step = int(weights["reward_sums"][3]) if "reward_sums" in weights else last.step if last else 0
    return step, last.value if last else 0.0


def full_weights(short: dict[str, Tensor], columns: list[int], floats: int, steps: int) -> dict[str, Tensor]:
    """The weights under the full script's names, with the observation's columns in its order."""
    own = {name.split(".")[0] for name in short} - {*RENAMED, *UNCHANGED}
    if own and columns != sorted(columns):
        raise Refusal(f"a fork's {', '.join(sorted(own))} may read the observation, whose entries change their order")
    weights = dict(short)
    weights["mix.weight"] = short["mix.weight"][:, [*columns, *range(len(columns), short["mix.weight"].shape[1])]]
    for name in ("aux.weight", "aux.bias"):  # it now predicts only floats, which come first
        weights[name] = short[name][columns[: max(floats, 1)]]
    for name in ("normaliser", "change_normaliser"):
        weights[f"{name}.mean"] = short[f"{name}.mean"][..., columns]
        weights[f"{name}.std"] = short[f"{name}.std"][..., columns]
        weights[f"{name}.count"] = torch.tensor(float(steps))
    weights = {re.sub(r"^\w+", lambda first: RENAMED.get(first[0], first[0]), name): x for name, x in weights.items()}
    if "reward_units" in weights:
        level, unit = weights.pop("reward_units")
        weights |= {f"target.{name}": x for name, x in weights.items() if not name.startswith("change_normaliser")}
    else:
        products, share_squares, return_squares, count = weights["reward_sums"]
        level, unit = products / (share_squares + 1e-30), (return_squares / count).sqrt()
    return weights | {"return_normaliser.mean": level, "return_normaliser.std": unit}
