"""The probes: how long each trains, where its verdicts begin, and what a failure suggests."""

from typing import NamedTuple


class Probe(NamedTuple):
    name: str
    steps: int
    behaviour: str  # of a right learner, in the episodes that the env notes as right
    cause: str
    failed_below: float = 0.4  # the share of such episodes
    ok_above: float = 0.6
    is_rule: bool = False  # one wrong episode fails it, and nothing need be learned. These run only on request

    @property
    def env_name(self) -> str:
        return f"Probe{self.name.title().replace('-', '')}-v0"


_PROBES = [
    Probe(
        "control",
        20_000,
        "named a cue in plain view",
        "The trainer does not learn the simplest task: check the loss's sign, that the optimiser steps, and that "
        "rewards line up with actions. A slow learner needs more --steps.",
        failed_below=0.6,
        ok_above=0.7,
    ),
    Probe(
        "memory",
        30_000,
        "named a cue from 4 steps back",
        "The agent has no working memory: it has no recurrent core, its state is not passed from step to step, or "
        "it is trained on steps out of order.",
        failed_below=0.6,
    ),
    Probe(
        "long-memory",
        80_000,
        "named a cue from 20 steps back",
        "Memory ends at a short window: training sequences start from a blank or wrong state, or the state is wiped "
        "within an episode. A slow learner needs more --steps.",
        failed_below=0.6,
    ),
    Probe(
        "leak",
        20_000,
        "missed the previous episode's cue (a guess misses 50%)",
        "The agent remembers the episode before: its state, previous action or frame stack is not wiped at a reset, "
        "or is wiped a step too early.",
        failed_below=0.46,
        ok_above=0.42,
    ),
    Probe(
        "time-limit",
        20_000,
        "took the better road, which a time limit often cuts,",
        "A truncation is not bootstrapped: it is taken as a termination, or the value comes from the next episode's "
        "first observation instead of the final one.",
    ),
    Probe(
        "termination",
        20_000,
        "avoided the road that terminates early",
        "A termination is bootstrapped: the target adds the value of the final observation, or of the next episode.",
    ),
    Probe(
        "late-reward",
        30_000,
        "waited 12 steps for the larger reward",
        "Credit does not travel back: check the recursion of returns or advantages, that the target network is "
        "updated, and that gamma is at least 0.9.",
    ),
    Probe(
        "rare-reward",
        15_000,
        "took a gamble that is worth over three times the sure reward",
        "A large rare reward does not count in full: rewards, advantages or TD errors are clipped, as a Huber loss "
        "does, or each small minibatch is scaled by itself.",
    ),
    Probe(
        "masks",
        8_000,
        "took only legal actions",
        "The mask is ignored, is a step old, or is left out of exploration or evaluation.",
        is_rule=True,
    ),
    Probe(
        "bounds",
        8_000,
        "kept its actions within the Box",
        "Actions reach the env without being clipped or squashed to the bounds of each entry.",
        is_rule=True,
    ),
]
PROBES = {probe.name: probe for probe in _PROBES}
