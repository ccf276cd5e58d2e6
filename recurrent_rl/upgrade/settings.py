"""Turns old settings into a new script's."""

from dataclasses import fields
from typing import Any

from torch.utils._pytree import tree_leaves

from recurrent_rl.upgrade.job import Job, Refusal

# What each flag was before it existed. The tables are for all scripts, for PPO and for DQN.
BEFORE: dict[str, Any] = dict(
    env_wrapper=[],
    eval_env_kwargs={},
    log_info=[],
    frame_stack=1,
    prev_action=True,
    norm_obs=True,
    encoder_blocks=0,
    layer_norm=False,
    norm_memory=False,
    keep_outputs=False,
    guard_inputs=False,
    centre_rewards=False,
)
PPO_BEFORE: dict[str, Any] = dict(
    reward_clip=10.0,
    exact_noise=False,
    anneal_noise=False,
    value_horizon=1.0,
    weigh_entropy=False,
    novelty_coef=0.0,
    inertia=0.0,
    final_temperature=1.0,
    whiten=False,
    steady_aux=False,
    adv_floor=0.0,
)
DQN_BEFORE: dict[str, Any] = dict(huber_delta=1.0, value_gain=1.0, cut_targets=False)

# The other flags of version 0.3. Any that is in none of these tables is a fork's.
OTHER_FLAGS = """
    env_id env_kwargs num_envs vector_mode total_timesteps seed cuda torch_threads lstm_size lstm_layers gate_horizon
    slow_share prev_reward learning_rate anneal_lr gamma max_grad_norm aux_coef num_steps bptt_len num_minibatches
    update_epochs gae_lambda norm_adv norm_reward clip_coef clip_vloss ent_coef vf_coef target_kl noise_correlation
    replay_tolerance buffer_size learning_starts train_frequency target_network_frequency tau batch_size
    episodic_update_len burn_in n_step reward_scale start_e end_e exploration_fraction explore_len priority_alpha
    priority_beta save_replay iteration_steps exp_name run_dir checkpoint_interval resume evaluate eval_episodes
    eval_interval eval_max_steps capture_video track wandb_project_name wandb_entity
"""
OLD_FLAGS = {*OTHER_FLAGS.split(), *BEFORE, *PPO_BEFORE, *DQN_BEFORE}


def is_dqn(args: dict[str, Any]) -> bool:
    return "buffer_size" in args


def completed(args: dict[str, Any]) -> dict[str, Any]:
    """Old settings, with the flags that came after them."""
    return BEFORE | (DQN_BEFORE if is_dqn(args) else PPO_BEFORE) | args


def convert_settings(old: dict[str, Any], script: Any, job: Job) -> tuple[dict[str, Any], dict[str, Any]]:
    """All of the script's settings, and the old ones that it does not take."""
    old, flags = completed(old), {field.name for field in fields(script.Args)}
    if unknown := sorted(old.keys() - flags - OLD_FLAGS):
        hint = "which --script lacks" if job.named_script else "so give that fork's new file as --script"
        raise Refusal(f"it has the flags {', '.join(unknown)} of a fork, {hint}")
    kept = {name: without_secrets(value, name, script, job) for name, value in old.items() if name in flags}
    retired = {name: value for name, value in sorted(old.items()) if name not in flags}
    if (
        kept.get("noise_correlation") and not old["exact_noise"]
    ):  # it was outside the network, so no greedy action had it
        retired["noise_correlation"] = kept["noise_correlation"]
        kept["noise_correlation"] = 0.0
    if "huber_delta" in kept and not old["reward_scale"]:  # it was the largest reward's size, so it cut none short
        retired["huber_delta"] = kept["huber_delta"]
        kept["huber_delta"] = None
    if old["norm_memory"] and "slow_share" in kept:  # it normalised all units; the share has no other effect by now
        kept["slow_share"] = 1.0
    if "head_size" in flags and "lstm_size" in old:  # the heads were as wide as the LSTM
        kept.setdefault("head_size", old["lstm_size"])
    return script.settings(script.Args()) | kept, retired


def without_secrets(value: Any, name: str, script: Any, job: Job) -> Any:
    """The script marks secrets. Version 0.3 marked objects, but kept their printed form, which may hold one."""
    if isinstance(value, str) and value.startswith("<unsaved> "):
        return script.UNSAVED
    if script.plain(value, name) == script.UNSAVED:
        job.secrets |= {str(leaf) for leaf in tree_leaves(value) if leaf and leaf != script.UNSAVED}
        return script.UNSAVED
    if isinstance(value, dict):
        return {key: without_secrets(x, key, script, job) for key, x in value.items()}
    return [without_secrets(x, "", script, job) for x in value] if isinstance(value, list) else value
