"""Action masks. The Masked env raises on any illegal action."""

import multiprocessing

import pytest
import torch

from recurrent_rl.audit import envs
from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, needs, only

pytestmark = needs("action masks")


@audit("add_masks", "Runner.observe", "collect", "act", "Policy")
@pytest.mark.parametrize(
    ("how", "kind", "actions", "mode"),
    [
        ("method", "bool", "discrete", "sync"),
        ("method", "list", "multi", "async"),
        ("info", "int8", "start", "sync"),
        ("info", "list", "binary", "sync"),
        ("dict", "float32", "multi_start", "sync"),
        ("dict", "int8", "discrete", "async"),
    ],
)
def test_no_illegal_action_is_taken(script, train, how, kind, actions, mode):
    """An action that the mask forbids reaches the env, in training, in evaluation or through load_agent."""
    if multiprocessing.get_start_method() != "fork":
        mode = "sync"  # a new interpreter could not import the file, which may have any name
    kwargs = dict(how=how, kind=kind, actions=actions)
    folder, summary = train(env="Masked", env_kwargs=kwargs, vector_mode=mode, eval_episodes=6)
    assert summary["eval_return_mean"] == summary["eval_return_no_memory"] == 5
    policy, env = script.load_agent(folder / "checkpoint.pt"), envs.Masked(**kwargs, lengths=[99])
    obs, _ = env.reset(seed=0)
    for _ in range(20):
        obs, *_ = env.step(policy(obs) if how == "dict" else policy(obs, action_mask=env.shown()))


@audit("collect", "gather", "ppo_loss", "CategoricalActor")
@only("ppo")
def test_the_update_uses_each_steps_own_mask(script):
    """The KL is not 0 before the first step, or a figure depends on the logits of illegal actions."""
    lab = Lab(script, env="Masked", env_kwargs={"actions": "multi"})
    lab.collect()
    for batch in lab.batches():
        plain = lab.loss(batch)
        assert plain[1]["losses/approx_kl"] < 1e-6 and plain[2].abs().max() < 1e-4
        boost = 1e12 * ~batch.inputs.mask.flatten(2)
        with lab.agent.actor.net.register_forward_hook(lambda module, args, logits, boost=boost: logits + boost):
            torch.testing.assert_close(lab.loss(batch), plain)
    with lab.agent.actor.net.register_forward_hook(lambda module, args, logits: 0 * logits):
        entropy = lab.loss(batch)[1]["losses/entropy"]
    choices = batch.inputs.mask[batch.valid].sum(-1)
    torch.testing.assert_close(entropy, choices.log().sum() / len(choices))


@audit("add_masks", "Runner.observe")
@pytest.mark.parametrize("how", ["method", "info"])
@pytest.mark.parametrize(
    ("broken", "message"), [("empty", "env 0.*empty"), ("long", r"env 0.*\(5,\)"), ("additive", "negative")]
)
def test_a_bad_mask_is_an_error(script, train, how, broken, message):
    """An empty mask on a live step, or a mask of the wrong shape, does not stop the run with a message."""
    with pytest.raises(script.RunError, match=message):
        train(env="Masked", env_kwargs={"broken": broken, "actions": "multi", "how": how})
