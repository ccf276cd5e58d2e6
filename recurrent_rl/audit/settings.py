"""The flags of the audit's runs."""

from recurrent_rl.audit import envs
from recurrent_rl.audit.scripts import flags_of, traits

# A check sets one of these only if the script has it. A check that is about one says so with `needs`.
OPTIONAL = {
    *("lstm_size", "lstm_layers", "gate_horizon", "prev_action", "prev_reward", "anneal_lr", "aux_coef"),
    *("norm_reward", "norm_adv", "clip_vloss", "target_kl", "noise_correlation", "weigh_entropy"),
    *("reward_scale", "huber_delta", "start_e", "explore_len", "target_network_frequency"),
}


def env_id(env):
    if hasattr(envs, env):
        return f"{envs.__name__}:audit/{env}-v0"
    return env if "-v" in env else f"envs:{env}-v0"


def takes(script, actions):
    """Whether the script takes the action space that `envs.SPACES` has under this name."""
    return "ppo" in traits(script) or not isinstance(envs.SPACES[actions], envs.Box)


def tiny(script, env="Counter", env_kwargs=None, ppo=(), dqn=(), **flags):
    """Flags for a run that takes a fraction of a second. `ppo` and `dqn` hold flags for that kind only."""
    small = dict(env_id=env_id(env), env_kwargs=env_kwargs or {}, cuda=False)
    small |= dict(num_envs=3, total_timesteps=120, lstm_size=16, eval_episodes=0)
    if "dqn" in traits(script):
        small |= dict(buffer_size=600, learning_starts=20, train_frequency=12, iteration_steps=24)
        small |= dict(batch_size=4, episodic_update_len=8)
        own = dict(dqn)
    else:
        small |= dict(num_steps=8, num_minibatches=2, update_epochs=2)
        own = dict(ppo)
    chosen = small | getattr(script, "AUDIT_FLAGS", {}) | own | flags
    absent = OPTIONAL - flags_of(script)
    return {name: value for name, value in chosen.items() if name not in absent}
