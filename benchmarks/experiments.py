"""Every learning run that can be recorded: its name, what trains it, and the flags that are not defaults."""

from typing import Any

SCRIPTS = PPO, MASKED, WHOLESEQ, DQN = ["ppo_lstm", "ppo_lstm_masked", "ppo_lstm_wholeseq", "dqn_lstm_episodic"]
LANDER, CARTPOLE, PENDULUM = "LunarLanderNoVel-v2", "CartPoleNoVel-v1", "PendulumNoVel-v1"
ENVPOOL = dict(env_id="examples.envpool_lander:EnvPoolLanderNoVel-v0", vector_mode="native")
SOLVED = {LANDER: 200.0}  # the mean training return, over 30,000 steps, at which a task counts as solved
SHORT_SIGHTED: dict[str, Any] = dict(gamma=0.9, gae_lambda=0.5)  # for tasks that pay for each answer at once

Experiment = tuple[str, dict[str, Any]]


def run(trainer: str, env_id: str, steps: float, **flags: Any) -> Experiment:
    return trainer, {"env_id": env_id, "total_timesteps": int(steps), **flags}


def cue(trainer: str, distance: int, steps: float, **flags: Any) -> Experiment:
    return run(trainer, "examples.cue:Cue-v0", steps, env_kwargs={"distance": distance}, eval_episodes=200, **flags)


def popgym(name: str, steps: float, **flags: Any) -> Experiment:
    return run(PPO, f"popgym:popgym-{name}-v0", steps, **flags)


def changed(name: str, **flags: Any) -> Experiment:
    return SUITE[name][0], SUITE[name][1] | flags


# The tasks on which a change to the learner is judged.
SUITE = {
    "lander": run(PPO, LANDER, 1e6),
    "lander-500k": run(PPO, LANDER, 5e5),
    "cartpole": run(PPO, CARTPOLE, 1e5),
    "pendulum": run(PPO, PENDULUM, 1e5),
    "mountaincar": run(PPO, "MountainCarContinuousNoVel-v0", 1e5),
    "lander-continuous": run(PPO, "LunarLanderContinuousNoVel-v2", 1e6),
    "RepeatFirstEasy": popgym("RepeatFirstEasy", 3e5),
    "RepeatPreviousEasy": popgym("RepeatPreviousEasy", 3e5),
    "RepeatFirstMedium": popgym("RepeatFirstMedium", 2e6, **SHORT_SIGHTED),
    "CountRecallEasy": popgym("CountRecallEasy", 2e6, **SHORT_SIGHTED),
    "minigrid": run(PPO, "minigrid:MiniGrid-MemoryS7-v0", 1e6),
    "cue-25": cue(PPO, 25, 2e5),
    "image-cue": run(PPO, "examples.cue:ImageCue-v0", 4e4),
    "taxi": run(MASKED, "Taxi-v4", 5e5),
    "wholeseq-cartpole": run(WHOLESEQ, CARTPOLE, 2e5),
    "wholeseq-cue-100": cue(WHOLESEQ, 100, 5e5),
    "dqn-cartpole": run(DQN, CARTPOLE, 3e5),
    "dqn-lander": run(DQN, LANDER, 1e6),
    "dqn-cue": cue(DQN, 50, 3e5, episodic_update_len="None"),
}

NO_MEMORY: dict[str, Any] = dict(lstm_layers=0, prev_action=False)
BASELINES = {"no-memory": NO_MEMORY, "4-frames": NO_MEMORY | dict(frame_stack=4)}
ABLATIONS: dict[str, dict[str, Any]] = {
    "no-prev-action": dict(prev_action=False),
    "aux-coef-0": dict(aux_coef=0.0),
    "gate-horizon-0": dict(gate_horizon=0),
    "plain-network": dict(encoder_blocks=0, layer_norm=False),
    "no-normalisers": dict(norm_obs=False, norm_reward=False),
    "no-keep-outputs": dict(keep_outputs=False),
    "noise-correlation-0": dict(noise_correlation=0.0),
    "no-anneal-noise": dict(anneal_noise=False),
    "value-horizon-1": dict(value_horizon=1.0),
    "no-whiten": dict(whiten=False),
    "no-steady-aux": dict(steady_aux=False),
}
ABLATIONS["textbook"] = {name: value for flags in ABLATIONS.values() for name, value in flags.items()}
ABLATIONS["textbook-normalised"] = ABLATIONS["textbook"] | dict(norm_obs=True, norm_reward=True)
ABLATED = [
    "lander-500k",
    "pendulum",
    "cue-25",
    "wholeseq-cue-100",
    "CountRecallEasy",
    "mountaincar",
    "lander-continuous",
]
ATARI: dict[str, Any] = dict(env_wrapper=["examples.atari:preprocess"], gamma=0.99, learning_rate=7e-4)
ATARI |= dict(num_envs=8, num_steps=64, num_minibatches=2, update_epochs=3, eval_episodes=8, eval_max_steps=1000)
RACE = dict(env_id=LANDER, solved=SOLVED[LANDER], seconds=180)

EXPERIMENTS: dict[str, Experiment] = {
    **SUITE,
    **{f"release-{name}": (f"release:{trainer}", flags) for name, (trainer, flags) in SUITE.items()},
    **{
        f"{task}-{name}": changed(task, **flags)
        for task in ("lander-500k", "cartpole", "cue-25")
        for name, flags in BASELINES.items()
    },
    **{f"{task}-{name}": changed(task, **flags) for task in ABLATED for name, flags in ABLATIONS.items()},
    "race-release": run(f"release:{PPO}", LANDER, 1e6, stop_at=SOLVED[LANDER]),
    "race-RecurrentPPO": ("RecurrentPPO", RACE),
    "race-SampleFactory": ("SampleFactory", RACE),
    "hopper": run(PPO, "Hopper-v5", 1e5, env_wrapper=["examples.mujoco_novel:positions_only"]),
    "roadrunner": run(PPO, "ale_py:RoadRunnerNoFrameskip-v4", 1.5e5, **ATARI),
}
