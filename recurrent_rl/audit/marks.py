"""What a check says about itself: its section of the report, where to look if it fails, and what it needs."""

import pytest

from recurrent_rl.audit.scripts import find, flags_of, traits
from recurrent_rl.audit.settings import takes

# Each takes the names to look at. The check's docstring says what a failure means.
audit = pytest.mark.audit(section="broken")  # holds in any algorithm
textbook = pytest.mark.audit(section="textbook")  # holds in published PPO or DQN; a fork may change it on purpose
ours = pytest.mark.audit(section="ours")  # holds for one of our departures; a fork may drop it without a word

smoke = pytest.mark.smoke  # exact, quick and true on any seed, and so part of the smoke run
only = pytest.mark.only  # the `traits` of the scripts that a test is for
needs = pytest.mark.needs  # each is a --flag, a name in the script, or one of FEATURES

FEATURES = {
    "action masks": lambda script: "masks" in traits(script),
    "whole sequences": lambda script: "wholeseq" in traits(script),
    "Box actions": lambda script: takes(script, "box"),
}

each_kind_of_action = pytest.mark.parametrize("actions", ["multi", pytest.param("box", marks=needs("Box actions"))])


def case(*values, needing):
    """One case of a parametrised check, which needs more than the others do."""
    return pytest.param(*values, marks=needs(needing))


def has(script, thing):
    if thing in FEATURES:
        return FEATURES[thing](script)
    if thing.startswith("--"):
        return thing[2:].replace("-", "_") in flags_of(script)
    return find(script, thing) is not None


def unmet(item):
    """What a collected check needs, and its script lacks."""
    wanted = [thing for mark in item.iter_markers("needs") for thing in mark.args]
    return [thing for thing in wanted if not has(item.callspec.params["script"], thing)]
