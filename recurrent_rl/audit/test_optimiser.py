"""What both algorithms share in learning: the gradient, the step and the auxiliary loss."""

import pytest
import torch
from torch.utils._pytree import tree_map

from recurrent_rl.audit.lab import Lab, close, only, scalars, spy, tags, textbook, traits


@textbook("aux_targets")
def test_the_auxiliary_target_is_the_change_of_smooth_entries_only(script):
    """The auxiliary target is not the standardised change, or it covers noise or a clock."""
    torch.manual_seed(0)
    velocity, known = torch.randn(200, 4), (torch.arange(200) > 0)[:, None].expand(200, 4)
    target = script.aux_targets(torch.stack([100 + 0.01 * velocity.cumsum(0), velocity], -1), known)
    torch.testing.assert_close(target[1:, :, 0], velocity[1:], atol=0.2, rtol=0)
    assert not target[..., 1].any()
    clock = torch.linspace(0, 1, 200)[:, None, None].expand(200, 4, 1)
    assert not script.aux_targets(clock, known).any()


def prepared(script, **flags):
    """A lab on an env with a smooth entry, and a batch from it."""
    lab = Lab(script, env="Drift", dqn=dict(reward_scale=1.0), **{"env_kwargs": {"lengths": [9, 2]}} | flags)
    lab.collect(60)
    return lab, lab.batches()[0]


@textbook("ppo_loss", "dqn_loss", "Agent.forward")
def test_the_gradient_is_that_of_the_loss(script):
    """A path from the weights to the loss is detached, or a part of the network gets no gradient at all."""
    actions = "box" if "ppo" in traits(script) else "multi"
    lab, batch = prepared(script, env_kwargs={"lengths": [9, 2], "actions": actions})
    lab.agent.double()
    batch = tree_map(lambda x: x.double() if x.is_floating_point() else x, batch)
    gradients = lab.loss(batch)[3].split([p.numel() for p in lab.trained()])
    for parameter, gradient in zip(lab.trained(), gradients, strict=True):
        nudge, losses = 1e-7 * torch.randn_like(parameter), []
        for step in (nudge, -2 * nudge):
            parameter.data += step
            losses.append(lab.loss(batch)[0].item())
        parameter.data += nudge
        assert (losses[0] - losses[1]) / 2 == pytest.approx((gradient @ nudge.flatten()).item(), rel=1e-2, abs=1e-13)
    reached = {p for p, gradient in zip(lab.trained(), gradients, strict=True) if gradient.any()}
    for module in (lab.agent.encoder, lab.agent.memory, lab.agent.actor):
        assert reached & set(module.parameters())


@textbook("ppo_loss", "dqn_loss", "Agent.aux_loss")
def test_the_auxiliary_term_has_its_weight(script, monkeypatch):
    """--aux-coef does not add that multiple of the mean error, on the steps whose change is known."""
    lab, batch = prepared(script)
    calls = spy(monkeypatch, lab.agent, "aux_loss")
    predicted, change = lab.output_of(lab.agent.aux, batch, aux_coef=1.0)[1], calls[0][0][1]
    known = batch.valid & (batch.inputs.vector[..., 0] > 0)
    if lab.replay:
        known[0] = False
    else:
        known &= ~torch.isin(tags(batch.inputs), tags(lab.rollout.inputs)[0])
        assert change[known][:, 2].std() > 0.5
    added = lab.loss(batch, aux_coef=0.7)[3] - lab.loss(batch, aux_coef=0.0)[3]
    error = (predicted - change).abs() ** (1 if getattr(lab.args, "steady_aux", False) else 2)
    close(added, lab.gradient(0.7 * (error.mean(-1) * known)[batch.valid].mean()))


@only("steady")
@textbook("learn", "make_batch", "_changes")
def test_the_auxiliary_target_has_the_scale_of_all_rollouts_so_far(script, train, monkeypatch):
    """The same change gets another target in each rollout, which the auxiliary head can only chase."""
    calls = spy(monkeypatch, script, "make_batch")
    train(env="Drift", env_kwargs={"lengths": [50]})
    batches = [batch for _, batch in calls]
    changes = [batch.inputs.vector[..., 2].diff(dim=0)[batch.change_known[1:]] for batch in batches]
    seen = torch.cat(changes)
    close(batches[-1].change[..., 2][batches[-1].change_known], (changes[-1] - seen.mean()) / seen.std(correction=0))


@only("whiten")
@textbook("_WhitenedAdam", "_make_optimizer")
def test_whitened_steps_follow_their_definition(script):
    """A step is not Adam's along the axes of the gradients' covariance, each divided by its deviation."""
    torch.manual_seed(0)
    weight, bias = (torch.nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in [(5, 3), (3,)])
    optimizer = script._make_optimizer([weight, bias], script.Args(learning_rate=0.1))
    (beta1, beta2), mix = optimizer.defaults["betas"], torch.randn(3, 3).double()
    axes, variance = torch.eye(3).double(), torch.ones(3)
    covariance, momentum, square = torch.zeros(3, 3), torch.zeros(5, 3), torch.zeros(5, 3)
    for step in range(1, 20):
        before, gradient = weight.detach().clone(), torch.randn(5, 3).double() @ mix * (100 if step == 18 else 1)
        weight.grad, bias.grad = gradient.clone(), torch.ones_like(bias)
        optimizer.step()
        covariance = 0.95 * covariance + gradient.T @ gradient * (step > 1)
        if step in (2, 16):
            old, (variance, axes) = axes, torch.linalg.eigh(3 * covariance / covariance.trace() + 0.03 * torch.eye(3))
            square = square @ (old.T @ axes).square()
        momentum = beta1 * momentum + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * (gradient @ axes).square()
        adam = momentum @ axes / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + 1e-5)
        close(weight.detach() - before, -0.1 * adam.clamp(-1, 1) / variance.sqrt() @ axes.T)


@textbook("optimise", "update")
@pytest.mark.parametrize("max_norm", [1e-3, 1e9])
def test_a_step_goes_down_the_clipped_gradient(script, monkeypatch, max_norm):
    """An update does not step against the loss's own gradient, shortened to --max-grad-norm if it is longer."""
    flags = dict(max_grad_norm=max_norm, ppo=dict(num_minibatches=1, update_epochs=1))
    lab, _ = prepared(script, env_kwargs={"lengths": [99]}, **flags)
    calls = spy(monkeypatch, script, "dqn_loss" if lab.replay else "ppo_loss")
    optimizer, steps = torch.optim.SGD(lab.trained(), lr=0), []
    optimizer.register_step_pre_hook(lambda *_: steps.append(torch.cat([p.grad.flatten() for p in lab.trained()])))
    for _ in range(2):  # the second would show a gradient that was left over
        data = [lab.replay, 1.0] if lab.replay else [script.make_batch(lab.rollout, lab.args)]
        script.update(lab.agent, optimizer, *data, lab.args)
    gradient = lab.loss(calls[-1][0][1])[3]
    close(steps[-1] / min(max_norm / gradient.norm(), 1), gradient)


@textbook("learn", "Run.set_learning_rate")
@pytest.mark.parametrize("anneal", [True, False])
def test_the_learning_rate_follows_its_schedule(script, train, monkeypatch, anneal):
    """The optimiser's rate does not fall linearly from --learning-rate to 0, or falls with --no-anneal-lr."""
    rates, optimise = [], script.optimise
    monkeypatch.setattr(script, "optimise", lambda o, *x: rates.append(o.param_groups[0]["lr"]) or optimise(o, *x))
    folder, _ = train(env_kwargs={"lengths": [99]}, learning_rate=0.01, anneal_lr=anneal, dqn=dict(learning_starts=24))
    expected = [0.01 * (1 - anneal * i / 5) for i in range(5)]
    assert list(scalars(folder)["charts/learning_rate"].values()) == pytest.approx(expected)
    assert list(dict.fromkeys(rates))[-4:] == pytest.approx(list(dict.fromkeys(expected))[-4:])


@only("chrono")
@textbook("Memory")
def test_gates_start_with_the_time_scales_asked_for(script):
    """--slow-share of the units do not start with time scales up to --gate-horizon, or the others not with none."""
    agent = Lab(script, False, lstm_size=256, gate_horizon=50, slow_share=0.25).agent
    gates = [(m.bias_ih_l0 + m.bias_hh_l0).view(4, -1) for m in agent.memory.modules() if isinstance(m, torch.nn.LSTM)]
    input_gate, forget_gate, *others = torch.cat(gates, dim=1).detach()
    assert (forget_gate > 0).float().mean().item() == pytest.approx(0.25, abs=0.08)
    assert forget_gate.min() == 0 and 30 < forget_gate.max().exp() <= 50
    assert torch.equal(input_gate, -forget_gate) and not torch.stack(others).any()


@only("ppo", "current")
@textbook("update")
def test_a_clipped_minibatch_counts_by_its_real_steps(script, monkeypatch):
    """After clipping, a minibatch with few real steps moves the weights as far as one with many, or further."""
    lab, _ = prepared(script, max_grad_norm=1e-3, num_minibatches=5, update_epochs=1)
    calls, optimizer, norms = spy(monkeypatch, script, "ppo_loss"), torch.optim.SGD(lab.trained(), lr=0), []
    optimizer.register_step_pre_hook(
        lambda *_: norms.append(torch.cat([p.grad.flatten() for p in lab.trained() if p.grad is not None]).norm())
    )
    script.update(lab.agent, optimizer, script.make_batch(lab.rollout, lab.args), lab.args)
    steps = torch.stack([args[1].valid.sum() for args, _ in calls]).float()
    assert steps.std() > 0
    close(torch.stack(norms) / 1e-3, steps / steps.mean())
