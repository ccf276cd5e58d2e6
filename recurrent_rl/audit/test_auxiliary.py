"""The auxiliary losses, which predict how the observation has just changed, and what an action pays."""

import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import case, needs, ours
from recurrent_rl.audit.tools import close

pytestmark = needs("--aux-coef")


@ours("Agent.aux_loss", "Encoder.update")
def test_the_auxiliary_target_is_the_change_of_smooth_entries_only(script):
    """The auxiliary target is not a position's last change, standardised over the run, or it covers noise."""
    lab = Lab(script, env="Drift", env_kwargs={"lengths": [30], "tick": 0})  # a constant, noise and a position
    lab.collect(60)
    inputs = torch.utils.data.default_collate(lab.seen)
    valid = (torch.arange(61) % 31 < 30)[:, None].expand(-1, 3)
    inputs.vector[~valid] += 5  # no change into or out of an idle step may count
    lab.agent.encoder.update(inputs, valid)
    change, known = inputs.vector[..., 2].diff(dim=0), valid[1:] & valid[:-1]
    target = torch.zeros(60, 3, 3)
    target[..., 2] = (change - change[known].mean()) / change[known].std(correction=0)
    features = lab.features().expand(61, -1, -1)

    def loss_with(miss):
        with lab.agent.aux.register_forward_hook(lambda *_: target + torch.tensor(miss)):
            loss = lab.agent.aux_loss(features, inputs)
        assert not loss[0].any()
        return loss[1:][known]

    assert loss_with([7, -7, 0]).abs().max() < 1e-3
    for miss in (1, -1):  # the loss is a mean over the three entries
        assert (loss_with([0, 0, miss]) - 1 / 3).abs().max() < 1e-3


@ours("Agent.aux_loss")
def test_a_change_is_predicted_from_the_step_that_ends_it(script):
    """A step's auxiliary loss depends on the features of another step."""
    lab = Lab(script, env="Drift")
    lab.collect(3)
    lab.agent.encoder.change_normaliser.std.fill_(0.1)  # so that every entry counts as smooth
    features = lab.features().detach().repeat(4, 1, 1).requires_grad_()
    loss = lab.agent.aux_loss(features, torch.utils.data.default_collate(lab.seen))
    (gradient,) = torch.autograd.grad(loss[2, 1], features)
    assert gradient.any(-1).nonzero().tolist() == [[2, 1]]


def reward_error(lab, batch):
    """Each step with a real one after it guesses its reward, in the unit of the steps that do not terminate."""
    whole = batch if lab.is_dqn else lab.rollout
    usual = whole.reward[whole.valid & ~whole.terminated]
    payoff = ((batch.reward - usual.mean()) / usual.std(correction=0)).float()
    guesses = lab.agent.reward_head(lab.learned_features(batch))
    miss = (guesses[..., 0] + guesses.gather(-1, 1 + batch.action)[..., 0] - payoff)[:-1][batch.valid[1:]].abs()
    return torch.where(miss < 1, miss**2 / 2, miss - 0.5).sum() / batch.valid.sum()


@needs("--prev-action")
@ours("ppo_loss", "dqn_loss", "Agent.reward_loss")
@pytest.mark.parametrize("prev_reward", [False, case(True, needing="--prev-reward")])
def test_the_auxiliary_terms_have_their_weight(script, prev_reward):
    """--aux-coef does not weigh both losses, or a reward is not guessed from its own step and action."""
    flags = dict(aux_coef=1.0, prev_action=True, prev_reward=prev_reward)
    lab = Lab(script, env="Drift", env_kwargs={"lengths": [9, 2], "rewards": [1.0, -3.0, 7.0, 0.5]}, **flags)
    lab.collect(24)
    lab.agent.encoder.change_normaliser.std.fill_(0.1)
    batch = lab.batches()[0]
    expected = lab.agent.aux_loss(lab.learned_features(batch), batch.inputs)[batch.valid].mean()
    added = lab.loss(batch, aux_coef=0.7)[3] - lab.loss(batch, aux_coef=0.0)[3]
    close(added, lab.gradient(0.7 * (expected + reward_error(lab, batch))))
    close(lab.loss(batch)[1]["losses/aux_loss"], expected.detach())
    close(lab.loss(batch)[1]["losses/reward_loss"], reward_error(lab, batch).detach())
