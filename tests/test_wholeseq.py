"""The four failures of the sb3-contrib pull request that first tried whole sequences as minibatches."""

import math

import pytest

from recurrent_rl.audit.lab import only, scalars

pytestmark = only("wholeseq")


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(dict(env_kwargs={"actions": "discrete"}), id="discrete actions"),
        pytest.param(dict(env="AnySpace", env_kwargs={"observations": "channels_first"}), id="images"),
        pytest.param(
            dict(env="Paid", env_kwargs={"lengths": [99]}, num_envs=1, num_minibatches=16), id="few sequences"
        ),
        pytest.param(dict(env="Paid", env_kwargs={"lengths": [1]}, num_minibatches=99), id="one-step minibatches"),
    ],
)
def test_the_known_failures_train(script, train, flags):
    norms = scalars(train(**flags)[0])["losses/grad_norm"].values()
    assert norms and all(0 < norm < math.inf for norm in norms)
