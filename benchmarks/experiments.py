"""Every learning run that can be recorded: its name, its script, the flags that are not defaults, and its seeds."""

from typing import Any, NamedTuple

from recurrent_rl import SCRIPTS

PPO, MASKED, WHOLESEQ, DQN = SCRIPTS
LANDER, CARTPOLE, PENDULUM = "LunarLanderNoVel-v2", "CartPoleNoVel-v1", "PendulumNoVel-v1"
ENVPOOL = dict(env_id="examples.envpool_lander:EnvPoolLanderNoVel-v0", vector_mode="native")
SOLVED = {LANDER: 200.0}  # the mean training return, over 30,000 steps, at which a task counts as solved


class Experiment(NamedTuple):
    script: str
    flags: dict[str, Any]
    seeds: int


def run(script: str, env_id: str, steps: float, seeds: int = 5, **flags: Any) -> Experiment:
    return Experiment(script, {"env_id": env_id, "total_timesteps": int(steps), **flags}, seeds)


def cue(script: str, steps: float, seeds: int = 5, **kwargs: int) -> Experiment:
    return run(script, "examples.cue:Cue-v0", steps, seeds, env_kwargs=kwargs, eval_episodes=96)


CLIFF: dict[str, Any] = dict(env_kwargs={"max_episode_steps": 100}, eval_episodes=1)
NO_MEMORY: dict[str, Any] = dict(lstm_layers=0, prev_action=False)
# Tasks with no part in tuning, and the GRU's score in Morad et al. 2023, which calls PositionOnly "Stateless".
POPGYM_GRU = {
    "RepeatFirstEasy": 1.0,
    "PositionOnlyPendulumEasy": 0.913,
    "NoisyPositionOnlyPendulumEasy": 0.894,
    "HigherLowerEasy": 0.529,
    "AutoencodeEasy": -0.283,
    "BattleshipEasy": -0.32,
}

EXPERIMENTS = {
    "lander": run(PPO, LANDER, 1e6, seeds=10),
    "lander-500k": run(PPO, LANDER, 5e5, seeds=10),
    "dqn-lander": run(DQN, LANDER, 5e5, seeds=2),
    "dqn-cartpole": run(DQN, CARTPOLE, 1e5, seeds=3),
    "cliff": run(PPO, "CliffWalking-v1", 1e5, seeds=3, **CLIFF),
    "dqn-cliff": run(DQN, "CliffWalking-v1", 4e4, seeds=3, **CLIFF),
    "dqn-windfall": run(DQN, "benchmarks.envs:Windfall-v0", 4e4, seeds=3),
    "dqn-fuse": run(DQN, "benchmarks.envs:Fuse-v0", 4e4, seeds=3),
    "mountaincar": run(PPO, "MountainCarContinuousNoVel-v0", 1e5, seeds=3, noise_correlation=0.97),
    "cartpole": run(PPO, CARTPOLE, 1e5),
    "mountaincar-128": run(PPO, "MountainCarContinuousNoVel-v0", 1e5, seeds=3, noise_correlation=0.97, num_steps=128),
    "cartpole-4-frames": run(PPO, CARTPOLE, 1e5, seeds=3, **NO_MEMORY, frame_stack=4),
    "cartpole-no-memory": run(PPO, CARTPOLE, 1e5, seeds=3, **NO_MEMORY),
    "cue-100": cue(PPO, 3e5, distance=100),
    "cue-50-to-100": cue(PPO, 3e5, distance=100, shortest=50),
    "dqn-cue-30": cue(DQN, 1e5, distance=30),
    "dqn-cue-100": cue(DQN, 3e5, distance=100),
    "dqn-cue-50-to-100": cue(DQN, 3e5, seeds=3, distance=100, shortest=50),
    "wholeseq-cue-100": cue(WHOLESEQ, 3e5, distance=100),
    "wholeseq-cue-400": cue(WHOLESEQ, 1e6, distance=400),
    "wholeseq-cue-50-to-100": cue(WHOLESEQ, 3e5, seeds=3, distance=100, shortest=50),
    "wholeseq-cue-1000": cue(WHOLESEQ, 3e6, seeds=3, distance=1000),
    **{name: run(PPO, f"popgym:popgym-{name}-v0", 3e5, seeds=1, eval_episodes=96) for name in POPGYM_GRU},
    # Each script on a GPU, with a task that it learns quickly.
    "cuda-pendulum": run(PPO, PENDULUM, 1e5, cuda=True),
    "cuda-image-cue": run(PPO, "examples.cue:ImageCue-v0", 5e4, cuda=True),
    "cuda-taxi": run(MASKED, "Taxi-v4", 1e5, cuda=True),
    "cuda-wholeseq-cartpole": run(WHOLESEQ, CARTPOLE, 1e5, cuda=True),
    "cuda-dqn-cartpole": run(DQN, CARTPOLE, 6e4, cuda=True),
}
