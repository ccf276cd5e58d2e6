"""Every learning run that can be recorded: its name, what trains it, and the flags that are not defaults."""

from typing import Any

SCRIPTS = PPO, MASKED, WHOLESEQ, DQN = ["ppo_lstm", "ppo_lstm_masked", "ppo_lstm_wholeseq", "dqn_lstm_episodic"]
LANDER, CARTPOLE, PENDULUM = "LunarLanderNoVel-v2", "CartPoleNoVel-v1", "PendulumNoVel-v1"
ENVPOOL = dict(env_id="examples.envpool_lander:EnvPoolLanderNoVel-v0", vector_mode="native")
SOLVED = {LANDER: 200.0}  # the mean training return, over 30,000 steps, at which a task counts as solved

Experiment = tuple[str, dict[str, Any]]


def run(trainer: str, env_id: str, steps: float, **flags: Any) -> Experiment:
    return trainer, {"env_id": env_id, "total_timesteps": int(steps), **flags}


def cue(trainer: str, distance: int, steps: float, **flags: Any) -> Experiment:
    return run(trainer, "examples.cue:Cue-v0", steps, env_kwargs={"distance": distance}, eval_episodes=96, **flags)


def changed(name: str, **flags: Any) -> Experiment:
    return HEADLINES[name][0], HEADLINES[name][1] | flags


HEADLINES = {
    "lander": run(PPO, LANDER, 1e6),
    "lander-500k": run(PPO, LANDER, 5e5),
    "cartpole": run(PPO, CARTPOLE, 1e5),
    "pendulum": run(PPO, PENDULUM, 1e5),
    "mountaincar": run(PPO, "MountainCarContinuousNoVel-v0", 1e5, noise_correlation=0.97),
    "lander-continuous": run(PPO, "LunarLanderContinuousNoVel-v2", 1e6),
    "cheetah": run(PPO, "HalfCheetah-v5", 2e5, eval_episodes=16),
    "image-cue": run(PPO, "examples.cue:ImageCue-v0", 1e5, eval_episodes=200),
    "wholeseq-cue-400": cue(WHOLESEQ, 400, 1e6),
    "dqn-lander": run(DQN, LANDER, 1e6),
    "short-lander": run(f"short/{PPO}", LANDER, 1e6),
    "short-cartpole": run(f"short/{PPO}", CARTPOLE, 1e5, eval_episodes=20),
    "short-pendulum": run(f"short/{PPO}", PENDULUM, 1e5),
    "short-taxi": run(f"short/{MASKED}", "Taxi-v4", 2e5),
    "short-wholeseq-cue-100": cue(f"short/{WHOLESEQ}", 100, 3e5),
    "short-dqn-lander": run(f"short/{DQN}", LANDER, 1e6),
}

NO_MEMORY: dict[str, Any] = dict(lstm_layers=0, prev_action=False)
BASELINES = {"no-memory": NO_MEMORY, "4-frames": NO_MEMORY | dict(frame_stack=4)}

# Trainers for benchmarks.suite, each with one of PPO's departures off.
ABLATIONS: dict[str, dict[str, Any]] = {
    "no-centre-rewards": dict(centre_rewards=False),
    "adv-floor-0": dict(adv_floor=0.0),
    "no-guard-inputs": dict(guard_inputs=False),
    "no-norm-memory": dict(norm_memory=False),
    "no-prev-action": dict(prev_action=False),
    "aux-coef-0": dict(aux_coef=0.0),
    "gate-horizon-0": dict(gate_horizon=0),
    "encoder-blocks-0": dict(encoder_blocks=0),
    "no-layer-norm": dict(layer_norm=False),
    "no-anneal-noise": dict(anneal_noise=False),
    "value-horizon-1": dict(value_horizon=1.0),
}
# All of them off, with the settings of CleanRL's ppo.py.
TEXTBOOK = {name: value for flags in ABLATIONS.values() for name, value in flags.items()}
TEXTBOOK |= dict(learning_rate=2.5e-4, gamma=0.99, gae_lambda=0.95, max_grad_norm=0.5, vf_coef=0.5, clip_vloss=True)
TEXTBOOK |= dict(num_envs=4, bptt_len=128)
ABLATIONS["whiten"] = dict(whiten=True)  # an option that is off by default

# The same for DQN. The first is its defaults, which the others are compared with.
DQN_ABLATIONS: dict[str, dict[str, Any]] = {
    "dqn": {},
    "dqn-no-centre-rewards": dict(centre_rewards=False),
    "dqn-no-guard-inputs": dict(guard_inputs=False),
    "dqn-aux-coef-0": dict(aux_coef=0.0),
    "dqn-gate-horizon-0": dict(gate_horizon=0),
    "dqn-plain-network": dict(encoder_blocks=0, layer_norm=False),
    "dqn-value-gain-1": dict(value_gain=1.0),
    "dqn-no-cut-targets": dict(cut_targets=False),
    "dqn-explore-len-1": dict(explore_len=1),
}

# Each of the eight scripts on a GPU, with a task that it learns quickly.
_ON_CUDA = {
    f"cuda-{prefix}{name}": run(folder + script, env_id, steps, cuda=True, eval_episodes=20, **flags)
    for prefix, folder in [("", ""), ("short-", "short/")]
    for name, script, env_id, steps, flags in [
        ("pendulum", PPO, PENDULUM, 1e5, dict[str, Any]()),
        ("taxi", MASKED, "Taxi-v4", 1e5, {}),
        ("wholeseq-cue-10", WHOLESEQ, "examples.cue:Cue-v0", 5e4, dict(env_kwargs={"distance": 10})),
        ("dqn-cartpole", DQN, CARTPOLE, 6e4, {}),
    ]
} | {"cuda-image-cue": changed("image-cue", cuda=True, total_timesteps=50_000)}

REACH = {"truncated": (PPO, {}), "wholeseq": (WHOLESEQ, {}), "dqn": (DQN, {}), "4-frames": (PPO, BASELINES["4-frames"])}
DISTANCES = {10: 5e4, 30: 1e5, 100: 3e5, 400: 1e6, 1000: 2e6}  # and the steps for each
RACE = dict(env_id=LANDER, solved=SOLVED[LANDER], seconds=180)

EXPERIMENTS: dict[str, Experiment] = {
    **HEADLINES,
    **_ON_CUDA,
    **{
        f"{task}-{name}": changed(task, **flags)
        for task in ("lander-500k", "cartpole")
        for name, flags in (BASELINES | {"textbook": TEXTBOOK}).items()
    },
    **{
        f"{name}-cue-{distance}": cue(script, distance, steps, **flags)
        for name, (script, flags) in REACH.items()
        for distance, steps in DISTANCES.items()
    },
    "race": run(PPO, LANDER, 1e6, stop_at=SOLVED[LANDER]),
    "race-release": run(f"0.2:{PPO}", LANDER, 1e6, stop_at=SOLVED[LANDER]),
    "race-RecurrentPPO": ("RecurrentPPO", RACE),
    "race-SampleFactory": ("SampleFactory", RACE),
}
