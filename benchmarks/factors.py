"""The designs that `python -m benchmarks.factorial` runs: their tasks, families of tasks, and factors."""

from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.launch import Edit
from benchmarks.tasks import TASKS, Task

Level = dict[str, Any] | Edit  # flags, or an edit of the script
AS_IS: Level = {}
KNOWN = TASKS | {f"cue-{d}": replace(TASKS["cue-25"], steps=1500 * d, env_kwargs={"distance": d}) for d in (100, 400)}
KNOWN["lander-300k"] = replace(TASKS["lander"], steps=300_000)
KNOWN["echo"] = Task("ordinary", "benchmarks.envs:Echo-v0", 80_000, 0.2, 1)
KNOWN["heater-reset"] = replace(TASKS["heater"], eval_env_kwargs={"setting": 20.1})
KNOWN["recall"] = Task("cue", "recurrent_rl.audit.envs:audit/Recall-v0", 30_000, 0.25, 1)


class Design(NamedTuple):
    script: str
    families: dict[str, list[str]]  # each is named before the runs, for the factors that are meant to help it
    factors: dict[str, tuple[Level, Level]]  # an effect is the first level's score less the second's
    longest: int  # a task's run is cut to this many steps

    @property
    def tasks(self) -> dict[str, Task]:
        names = [name for family in self.families.values() for name in family]
        return {name: replace(KNOWN[name], steps=min(KNOWN[name].steps, self.longest)) for name in names}


def flag(name: str, first: Any, second: Any) -> tuple[Level, Level]:
    return {name: first}, {name: second}


def kept(text: str, without: str) -> tuple[Level, Level]:
    """A part of the script, against the script without it."""
    return AS_IS, (text, without)


def tried(text: str, changed: str) -> tuple[Level, Level]:
    """A change that the script lacks, against the script as it is."""
    return (text, changed), AS_IS


MOMENTUM, KEEN = kept("(0.6, 0.999)", "(0.9, 0.999)"), kept("input_gate[slow] *= 6", "pass")
WEIGHED = (AS_IS, {"weigh_entropy": False, "ent_coef": 0.01})
REWARD_HEAD = kept(' + logged["reward_loss"]', "")
LIMIT = kept("sqrt().clamp(min=1)\n    if", "sqrt().clamp(1, 1)\n    if")
SHARED = {
    "Compressed inputs": kept("reals).asinh()", "reals)"),
    "Muted constant inputs": kept("*= self.normaliser.std > 1e-17", "*= 1"),
    "Centred rewards": kept("self.mean.zero_().clamp_(means.min(), means.max())", "self.mean.zero_()"),
    "Auxiliary loss": (AS_IS, {"aux_coef": 0.0}),
    "Slow gates": (AS_IS, {"gate_horizon": 0}),
    "Normalised memory": flag("norm_memory", True, False),
    "Previous action": flag("prev_action", True, False),
    "LayerNorm in the heads": flag("layer_norm", True, False),
}
DQN_VALUES = {
    "Compressed values": kept("torch.tensor(True))", "torch.tensor(False))"),
    "Value head times 10": kept("10 * self.value", "self.value"),
}
FOR_LONG_RUNS = {name: SHARED[name] for name in ("Auxiliary loss", "Normalised memory", "Previous action")}
FOR_LONG_RUNS["Keen input gates"] = KEEN


DESIGNS = {
    "ppo": Design(
        script="ppo_lstm",
        families={
            "memory": ["cartpole", "pendulum", "noisy-cartpole", "cue-25", "lander"],
            "scales": ["fuse", "sonar", "auction", "heater", "dock", "windfall"],
            "others": ["frozenlake", "interview", "stalls", "mixer", "dart", "reacher"],
        },
        factors=SHARED
        | {
            "Growing rollouts": flag("num_steps", None, 128),
            "Bounded value loss": tried(
                "* value_loss", "* value_loss / masked_mean(2 * value_loss.detach(), batch.valid).clamp(min=1)"
            ),
            "Keen input gates": KEEN,
            "Encoder block": flag("encoder_blocks", 1, 0),
            "Floor under advantages": tried("var.sqrt() + 1e-8", "var.sqrt() + 0.1"),
            "Deviation 0.5, not 1": tried("math.log(variance)", "math.log(variance / 4)"),
            "Momentum 0.6, not 0.9": MOMENTUM,
            "Rate 0.003, not 0.0015": flag("learning_rate", 3e-3, 1.5e-3),
            "Entropy 0.012, not 0.003": flag("ent_coef", 0.012, 0.003),
            "Lambda 0.95, not 0.85": flag("gae_lambda", 0.95, 0.85),
            "Clip 0.3, not 0.2": flag("clip_coef", 0.3, 0.2),
        },
        longest=50_000,
    ),
    # The parts that are there for tasks which the short runs above cannot learn.
    "ppo-long": Design(
        script="ppo_lstm",
        families={"lander": ["lander"], "cue-100": ["cue-100"]},
        factors=FOR_LONG_RUNS,
        longest=150_000,
    ),
    # Parts that each serve one kind of task, and that the design above would drown in the others' effects.
    "ppo-parts": Design(
        script="ppo_lstm",
        families={"long waits": ["cartpole"], "rare rewards": ["auction", "frozenlake"], "Boxes": ["dart"]},
        factors={
            "Plain copy of the inputs": kept("cat([vector, vector.", "cat([vector.asinh(), vector."),
            "Critic's longer lambda": (AS_IS, {"value_horizon": 1.0}),
            "Weighed entropy": WEIGHED,
            "Quick noise": kept("(3 * self.spread)", "self.spread"),
        },
        longest=50_000,
    ),
    # Parts against three ways to end badly: a poor greedy policy, a relapse, and a choice made before it is understood.
    "ppo-ends": Design(
        script="ppo_lstm",
        families={"lander": ["lander"], "recall": ["recall"], "cue-100": ["cue-100"]},
        factors={
            "Falling temperature": (AS_IS, {"final_temperature": 1.0}),
            "Limit on the critic's errors": LIMIT,
            "Weighed entropy": WEIGHED,
        },
        longest=150_000,
    ),
    # Inertia is full only after 50,000 steps, and the stall that it is meant for comes later still.
    "ppo-inertia": Design(
        script="ppo_lstm",
        families={"lander": ["lander-300k"]},
        factors={"Inertia": (AS_IS, {"inertia": 0.0})},
        longest=300_000,
    ),
    # A goal that no reward points to.
    "ppo-novelty": Design(
        script="ppo_lstm",
        families={"cliff": ["cliff"]},
        factors={"Novelty while lost": (AS_IS, {"novelty_coef": 0.0})},
        longest=40_000,
    ),
    # Each of the next five tries a part on the kind of task that it is there for, and nothing else adds noise.
    "ppo-rewards": Design(
        script="ppo_lstm",
        families={"pay on each step": ["echo", "fuse"]},
        factors={"Predicted rewards": REWARD_HEAD},
        longest=80_000,
    ),
    "ppo-waits": Design(
        script="ppo_lstm",
        families={"far endings": ["cartpole"]},
        factors={"Critic's longer lambda": (AS_IS, {"value_horizon": 1.0})},
        longest=60_000,
    ),
    "ppo-relapse": Design(
        script="ppo_lstm",
        families={"solved early": ["recall"]},
        factors={"Limit on the critic's errors": LIMIT},
        longest=30_000,
    ),
    "ppo-noise": Design(
        script="ppo_lstm",
        families={"few steps matter": ["interview", "lottery", "cue-100"]},
        factors={"Weighed entropy": WEIGHED},
        longest=150_000,
    ),
    "ppo-constants": Design(
        script="ppo_lstm",
        families={"a setting moves": ["heater-reset"]},
        factors={"Muted constant inputs": SHARED["Muted constant inputs"]},
        longest=15_000,
    ),
    "wholeseq": Design(
        script="ppo_lstm_wholeseq",
        families={"cue-400": ["cue-400"]},
        factors={"Keen input gates": KEEN, "Weighed entropy": WEIGHED},
        longest=600_000,
    ),
    "dqn": Design(
        script="dqn_lstm_episodic",
        families={"memory": ["cartpole", "cue-25", "noisy-cartpole"], "scales": ["fuse", "windfall", "heater", "sonar"]}
        | {"others": ["frozenlake"]},
        factors=SHARED | DQN_VALUES | {"Momentum 0.6, not 0.9": MOMENTUM},
        longest=25_000,
    ),
    # The parts that deal with random actions, on tasks where those cost most, or where a goal must be found.
    "dqn-parts": Design(
        script="dqn_lstm_episodic",
        families={"blunders": ["cliff", "fuse"], "goals": ["frozenlake", "taxi"], "memory": ["cartpole", "cue-25"]},
        factors={
            "Unit from greedy steps": kept(" & (~newest.explored | (epsilon > 0.5))", ""),
            "Targets cut at random actions": kept("torch.where(batch.explored, value, target)", "target"),
            "Held random actions": flag("explore_len", 5, 1),
        },
        longest=40_000,
    ),
    "dqn-values": Design(
        script="dqn_lstm_episodic",
        families={"disasters": ["fuse", "cliff"], "rising values": ["cartpole", "heater"]},
        factors={"Predicted rewards": REWARD_HEAD} | DQN_VALUES,
        longest=40_000,
    ),
    "dqn-spikes": Design(
        script="dqn_lstm_episodic",
        families={"spikes": ["windfall"]},
        factors={"Value head times 10": DQN_VALUES["Value head times 10"]},
        longest=20_000,
    ),
    "dqn-long": Design(
        script="dqn_lstm_episodic",
        families={"cartpole": ["cartpole"], "cue-100": ["cue-100"]},
        factors=FOR_LONG_RUNS,
        longest=150_000,
    ),
}
