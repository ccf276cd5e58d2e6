"""The flags of the audit's runs."""

from functools import cache

from recurrent_rl.audit import envs
from recurrent_rl.audit.scripts import flags_of, traits

# A check sets one of these only if the script has it. A check that is about one says so with `needs`.
OPTIONAL = {
    *("cuda", "vector_mode", "eval_max_steps", "lstm_size", "lstm_layers", "gate_horizon", "prev_action"),
    "prev_reward",
    *("anneal_lr", "aux_coef", "keep_outputs", "guard_inputs", "centre_rewards", "norm_reward", "reward_clip"),
    *("norm_adv", "clip_vloss", "target_kl", "noise_correlation", "anneal_noise", "value_horizon", "steady_aux"),
    *("reward_scale", "huber_delta", "cut_targets", "start_e", "explore_len", "target_network_frequency"),
}


def env_id(env):
    if hasattr(envs, env):
        return f"{envs.__name__}:audit/{env}-v0"
    return env if "-v" in env else f"envs:{env}-v0"


@cache
def takes(script, actions):
    """Whether the script takes the action space that `envs.SPACES` has under this name."""
    if "full" in traits(script):
        return "ppo" in traits(script) or not isinstance(envs.SPACES[actions], envs.Box)
    try:
        script.make_env(env_id("Counter"), actions=actions).close()
    except SystemExit:
        return False
    return True


def tiny(script, env="Counter", env_kwargs=None, ppo=(), dqn=(), **flags):
    """Flags for a run that takes a fraction of a second. `ppo` and `dqn` hold flags for that kind only."""
    env_kwargs = env_kwargs or {}
    if env_kwargs.get("actions") == "multi" and not takes(script, "multi"):
        env_kwargs = env_kwargs | {"actions": "discrete"}  # one choice in place of two
    small = dict(env_id=env_id(env), env_kwargs=env_kwargs, cuda=False)
    small |= dict(num_envs=3, total_timesteps=120, lstm_size=16, eval_episodes=0)
    if "dqn" in traits(script):
        small |= dict(buffer_size=600, learning_starts=20, train_frequency=12, batch_size=8, iteration_steps=24)
        own = dict(dqn)
    else:
        small |= dict(num_steps=8, num_minibatches=2, update_epochs=2)
        own = dict(ppo)
    chosen = small | getattr(script, "AUDIT_FLAGS", {}) | own | flags
    absent = OPTIONAL - flags_of(script)
    chosen = {name: value for name, value in chosen.items() if name not in absent}
    if "short" in traits(script) and "masks" in traits(script) and env != "Masked" and hasattr(envs, env):
        chosen["env_kwargs"] = chosen["env_kwargs"] | {"all_legal": True}  # it refuses an env that has no mask
    return chosen
