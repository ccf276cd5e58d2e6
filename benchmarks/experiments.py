"""Every recorded learning run: its name, what trains it, and the flags that are not defaults."""

from typing import Any

SCRIPTS = PPO, MASKED, WHOLESEQ, DQN = ["ppo_lstm", "ppo_lstm_masked", "ppo_lstm_wholeseq", "dqn_lstm_episodic"]
LANDER, CARTPOLE, PENDULUM = "LunarLanderNoVel-v2", "CartPoleNoVel-v1", "PendulumNoVel-v1"
ENVPOOL = dict(env_id="examples.envpool_lander:EnvPoolLanderNoVel-v0", vector_mode="native")
SPREAD = dict(env_id="examples.many_agents:PettingZoo-v0", env_kwargs={"module": "mpe2.simple_spread_v4"})
POPGYM = ["RepeatFirstEasy", "RepeatPreviousEasy", "CountRecallEasy", "NoisyPositionOnlyCartPoleEasy"]
GAMES = ["MineSweeper", "Battleship", "Concentration"]
DISTANCES = {25: 2e5, 100: 5e5, 500: 1e6}  # of the cue task, and the steps that each is given
DQN_LANDER: dict[str, Any] = dict(num_envs=16, learning_rate=2e-3, tau=0.1, reward_scale=0.03, n_step=5)
DQN_LANDER |= dict(explore_len=10, end_e=0.02, buffer_size=200_000, aux_coef=0.3, gate_horizon=0)


def run(trainer: str, env_id: str, steps: float | None = None, **flags: Any) -> tuple[str, dict[str, Any]]:
    return trainer, {"env_id": env_id, **({"total_timesteps": int(steps)} if steps else {}), **flags}


def cue(trainer: str, distance: int, steps: float, **flags: Any) -> tuple[str, dict[str, Any]]:
    return run(trainer, "examples.cue:Cue-v0", steps, env_kwargs={"distance": distance}, eval_episodes=200, **flags)


EXPERIMENTS = {
    "lander": run(PPO, LANDER, 1e6),
    "cartpole": run(PPO, CARTPOLE, 1e5),
    "cartpole-longer": run(PPO, CARTPOLE, 3e5),
    "pendulum": run(PPO, PENDULUM, 3e5),
    "mountaincar": run(PPO, "MountainCarContinuousNoVel-v0", 3e5),
    "lander-continuous": run(PPO, "LunarLanderContinuousNoVel-v2", 1e6),
    "wholeseq-lander": run(WHOLESEQ, LANDER, 1e6),
    "wholeseq-cartpole": run(WHOLESEQ, CARTPOLE, 2e5),
    "wholeseq-pendulum": run(WHOLESEQ, PENDULUM, 5e5),
    "dqn-cartpole": run(DQN, CARTPOLE, 3e5),
    "dqn-lander": run(DQN, LANDER, 1.5e6, **DQN_LANDER),
    "dqn-cue": cue(DQN, 50, 3e5, episodic_update_len="None", train_frequency=128, reward_scale=1.0),
    "zoo-cartpole": run("RecurrentPPO", CARTPOLE),
    "zoo-lander": run("RecurrentPPO", LANDER, as_long_as="lander"),
    "zoo-pendulum": run("RecurrentPPO", PENDULUM, as_long_as="pendulum"),
    "ablation-aux": run(PPO, LANDER, 1e6, aux_coef=0.0),
    "ablation-gates": run(PPO, LANDER, 1e6, gate_horizon=0),
    "ablation-noise": run(PPO, "LunarLanderContinuousNoVel-v2", 1e6, noise_correlation=0.0),
    **{f"untuned-{name}": run(PPO, f"popgym:popgym-{name}-v0", 3e5) for name in POPGYM},
    "minigrid": run(PPO, "minigrid:MiniGrid-MemoryS7-v0", 1e6),
    "image-cue": run(PPO, "examples.cue:ImageCue-v0", 4e4),
    "taxi": run(MASKED, "Taxi-v4", 5e5),
    **{
        f"game-{game}-{trainer}": run(trainer, f"examples.masked_games:Masked{game}-v0", 3e5)
        for game in GAMES
        for trainer in (MASKED, PPO, "MaskablePPO")
    },
    **{
        f"early-MineSweeper-{trainer}": run(
            trainer, "examples.masked_games:MaskedMineSweeper-v0", 1e5, eval_episodes=500
        )
        for trainer in (MASKED, PPO, "MaskablePPO")
    },
    **{
        f"cue-{trainer}-{distance}": cue(trainer, distance, steps)
        for trainer in (WHOLESEQ, PPO)
        for distance, steps in DISTANCES.items()
    },
    "cue-long-rollout-500": cue(WHOLESEQ, 500, 3e6, num_steps=2048),
    "scale-envpool": (PPO, {**ENVPOOL, "total_timesteps": 1_000_000, "judge_on": LANDER}),
    "scale-torchrun": run(PPO, LANDER, 1e6, processes=2),
    "scale-agents": (
        PPO,
        {**SPREAD, "vector_mode": "native", "num_envs": 24, "total_timesteps": 300_000, "ent_coef": 0.0},
    ),
}
