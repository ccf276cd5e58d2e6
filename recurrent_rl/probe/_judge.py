"""Turns the episodes that the envs noted into a verdict."""

import math
from typing import NamedTuple

from recurrent_rl.probe._catalogue import Probe

OK = "ok"
FAILED = "FAILED"
UNSURE = "could not tell"

_DEVIATIONS = 3  # the half-width of a confidence interval
_FEWEST_EPISODES = 50


class Episode(NamedTuple):
    env: str
    draw: str  # equal in episodes that had the same luck
    steps: int
    right: bool
    judged: bool = True

    @classmethod
    def parse(cls, line: str) -> "Episode":
        env, draw, steps, right, judged = line.split()
        return cls(env, draw, int(steps), right == "1", judged == "1")


class Verdict(NamedTuple):
    word: str
    reason: str
    share: float | None = None  # of the judged episodes, those in which the agent acted as a right learner does
    episodes: int = 0
    may_be_slow: bool = False  # it failed, though it learned the env's practice episodes


def judge(probe: Probe, episodes: list[Episode], steps: int) -> Verdict:
    """`episodes` are in order of time, from a trainer that was asked for `steps`."""
    if not episodes:
        return Verdict(UNSURE, "The command finished no episode of the env: check that it trains on {env}.")
    if probe.is_rule:
        return _judge_rule(probe, episodes)
    training = _without_evaluation(episodes, steps)
    quarter = len(training) // 4
    earlier = _distinct(training[2 * quarter : 3 * quarter])
    last = _distinct(training[3 * quarter :])
    if len(last) < _FEWEST_EPISODES:
        advice = "raise --steps, and do not reset the env with the same seed each time"
        return Verdict(UNSURE, f"Too few different episodes in the last quarter of training ({len(last)}): {advice}.")

    share = sum(last) / len(last)
    low, high = _interval(last)
    seen = f"The agent {probe.behaviour} in {share:.0%} of {len(last):,} episodes."
    is_rising = bool(earlier) and low > _interval(earlier)[1]
    if high < probe.failed_below and is_rising:
        return Verdict(UNSURE, f"{seen} That share is still rising: raise --steps.", share, len(last))
    if high < probe.failed_below:
        practice = [episode.right for episode in training[3 * quarter :] if not episode.judged]
        may_be_slow = bool(practice) and _interval(practice)[0] > probe.ok_above
        return Verdict(FAILED, f"{seen} {probe.cause}", share, len(last), may_be_slow)
    if low > probe.ok_above:
        return Verdict(OK, seen, share, len(last))
    return Verdict(UNSURE, f"{seen} That is not clearly right or wrong: raise --steps.", share, len(last))


def _judge_rule(probe: Probe, episodes: list[Episode]) -> Verdict:
    """A rule holds from the first step, and in evaluation too."""
    kept = sum(episode.right for episode in episodes)
    share = kept / len(episodes)
    seen = f"The agent {probe.behaviour} in {kept:,} of {len(episodes):,} episodes."
    if kept < len(episodes):
        return Verdict(FAILED, f"{seen} {probe.cause}", share, len(episodes))
    if kept < _FEWEST_EPISODES:
        return Verdict(UNSURE, f"{seen} Those are too few: raise --steps.", share, len(episodes))
    return Verdict(OK, seen, share, len(episodes))


def _without_evaluation(episodes: list[Episode], steps: int) -> list[Episode]:
    """Keeps the envs that were at work in the first quarter of the run. Later ones may play a handicapped agent."""
    steps_left = min(steps, sum(episode.steps for episode in episodes)) / 4
    early = set()
    for episode in episodes:
        early.add(episode.env)
        steps_left -= episode.steps
        if steps_left <= 0:
            break
    return [episode for episode in episodes if episode.env in early]


def _distinct(episodes: list[Episode]) -> list[bool]:
    """Envs with equal seeds repeat each other's episodes, and a repeat is no further evidence."""
    return list({episode.draw: episode.right for episode in episodes if episode.judged}.values())


def _interval(outcomes: list[bool]) -> tuple[float, float]:
    """Wilson's score interval for the share that is true."""
    n = len(outcomes)
    hits = sum(outcomes)
    z = _DEVIATIONS
    centre = (hits + z**2 / 2) / (n + z**2)
    radius = z * math.sqrt(hits * (n - hits) / n + z**2 / 4) / (n + z**2)
    return centre - radius, centre + radius
