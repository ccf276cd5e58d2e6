"""What both algorithms share in learning: the gradient, the step and the weights at the start."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, case, needs, only, ours, smoke, textbook
from recurrent_rl.audit.scripts import traits
from recurrent_rl.audit.settings import takes
from recurrent_rl.audit.tools import batches_in, close, scalars, spy


def prepared(script, **flags):
    """A lab on an env with a smooth entry, and a batch from it."""
    lab = Lab(script, env="Drift", dqn=dict(reward_scale=1.0), **{"env_kwargs": {"lengths": [9, 2]}} | flags)
    lab.collect(60)
    if hasattr(lab.agent.encoder, "change_normaliser"):
        lab.agent.encoder.change_normaliser.std.fill_(0.1)  # so that the auxiliary loss counts
    return lab, lab.batches()[0]


@textbook("ppo_loss", "dqn_loss", "Agent.forward")
def test_the_gradient_is_that_of_the_loss(script):
    """A path from the weights to the loss is detached."""
    actions = "box" if takes(script, "box") else "multi"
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


@smoke
@audit("optimise", "make_optimizer", "update", "learn")
def test_an_update_lowers_the_loss(script, train, monkeypatch):
    """A small update leaves its own batch's loss as it was, or raises it: does the optimiser step, and downhill?"""
    name = "dqn_loss" if "dqn" in traits(script) else "ppo_loss"
    loss, update, changes = getattr(script, name), script.update, []
    calls = spy(monkeypatch, script, name)

    def compare(*args):
        metrics = update(*args)
        arguments, (before, *_) = calls[-1]
        changes.append(loss(*arguments)[0].item() - before.item())
        return metrics

    monkeypatch.setattr(script, "update", compare)
    flags = dict(learning_rate=1e-5, total_timesteps=48, ppo=dict(num_minibatches=1, update_epochs=1))
    train(env="Paid", env_kwargs={"lengths": [99]}, **flags)
    assert changes and changes[0] < 0  # later ones have momentum from other batches


@smoke
@audit("Agent", "Memory", "learn")
def test_every_parameter_gets_a_gradient(script, train, monkeypatch):
    """A parameter is never trained. If that is meant, make it a buffer or turn off its requires_grad."""
    runners, reached = spy(monkeypatch, script.Runner, "__init__"), set()

    def note(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        reached.update(p for p in parameters if p.grad is not None and p.grad.any())

    def starved():
        kwargs = {"lengths": [9, 2], "rewards": [1.0, -3.0], "actions": "box" if takes(script, "box") else "multi"}
        with register_optimizer_step_pre_hook(note):
            train(env="Drift", env_kwargs=kwargs)
        named = runners[-1][0][2].named_parameters()
        # The auxiliary heads are among our departures, and have their own checks.
        heads = ("aux.", "reward_head.")
        return {name: p not in reached for name, p in named if p.requires_grad and not name.startswith(heads)}

    found = starved()
    if any(found.values()) and getattr(script, "AUDIT_FLAGS", None):  # which may have switched a term off
        monkeypatch.setattr(script, "AUDIT_FLAGS", {})
        found |= {name: False for name, is_starved in starved().items() if not is_starved}
    if names := [name for name, is_starved in found.items() if is_starved]:
        pytest.fail(f"No optimiser got a gradient for {', '.join(names)}.")


def gradient_in(lab):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in lab.trained()])


@textbook("optimise", "update")
@pytest.mark.parametrize("max_norm", [1e-3, 1e9])
def test_a_step_goes_down_the_clipped_gradient(script, monkeypatch, max_norm):
    """An update does not step against the loss's own gradient, shortened to --max-grad-norm if it is longer."""
    flags = dict(max_grad_norm=max_norm, ppo=dict(num_minibatches=1, update_epochs=1))
    lab, _ = prepared(script, env_kwargs={"lengths": [99]}, **flags)
    calls = spy(monkeypatch, script, "dqn_loss" if lab.replay else "ppo_loss")
    optimizer, steps = torch.optim.SGD(lab.trained(), lr=0), []
    optimizer.register_step_pre_hook(lambda *_: steps.append(gradient_in(lab)))
    for _ in range(2):  # the second would show a gradient that was left over
        lab.update(optimizer)
    gradient = lab.loss(batches_in(calls)[-1])[3]
    close(steps[-1] / min(max_norm / gradient.norm(), 1), gradient)


@textbook("learn", "Run.set_learning_rate")
@pytest.mark.parametrize("anneal", [True, case(False, needing="--anneal-lr")])
def test_the_learning_rate_follows_its_schedule(script, train, monkeypatch, anneal):
    """The optimiser's rate does not fall linearly from --learning-rate to 0, or falls with --no-anneal-lr."""
    rates, update = [], script.update

    def note_rate(*args):
        rates.extend(x.param_groups[0]["lr"] for x in args if isinstance(x, torch.optim.Optimizer))
        return update(*args)

    monkeypatch.setattr(script, "update", note_rate)
    folder, _ = train(env_kwargs={"lengths": [99]}, learning_rate=0.01, anneal_lr=anneal, dqn=dict(learning_starts=24))
    expected = [0.01 * (1 - anneal * i / 5) for i in range(5)]
    assert list(scalars(folder)["charts/learning_rate"].values()) == pytest.approx(expected)
    assert list(dict.fromkeys(rates))[-4:] == pytest.approx(list(dict.fromkeys(expected))[-4:])


@needs("--gate-horizon", "--slow-share")
@ours("Memory")
def test_gates_start_with_the_time_scales_asked_for(script):
    """--slow-share of the units do not start with time scales up to --gate-horizon, or the others not with none."""
    agent = Lab(script, False, lstm_size=256, gate_horizon=50, slow_share=0.25).agent
    gates = [(m.bias_ih_l0 + m.bias_hh_l0).view(4, -1) for m in agent.memory.modules() if isinstance(m, torch.nn.LSTM)]
    if not gates:
        pytest.skip("the script has no nn.LSTM")
    input_gate, forget_gate, *others = torch.cat(gates, dim=1).detach()
    assert (forget_gate > 0).float().mean().item() == pytest.approx(0.25, abs=0.08)
    assert forget_gate.min() == 0 and 30 < forget_gate.max().exp() <= 50
    assert torch.equal(input_gate, -forget_gate) and not torch.stack(others).any()


@only("ppo")
@ours("update")
def test_a_clipped_minibatch_counts_by_its_real_steps(script, monkeypatch):
    """After clipping, a minibatch with few real steps moves the weights as far as one with many, or further."""
    lab, _ = prepared(script, max_grad_norm=1e-3, num_minibatches=5, update_epochs=1)
    calls, optimizer, norms = spy(monkeypatch, script, "ppo_loss"), torch.optim.SGD(lab.trained(), lr=0), []
    optimizer.register_step_pre_hook(lambda *_: norms.append(gradient_in(lab).norm()))
    lab.update(optimizer)
    steps = torch.stack([args[1].valid.sum() for args, _ in calls]).float()
    assert steps.std() > 0
    close(torch.stack(norms) / 1e-3, steps / steps.mean())


@ours("linear", "head", "Agent")
def test_layers_start_orthogonal_and_heads_near_zero(script):
    """A fresh layer is not orthogonal with a zero bias, or a fresh head already favours some output."""
    lab = Lab(script, False)
    for name, layer in lab.agent.named_modules():
        if isinstance(layer, torch.nn.Linear) and "memory" not in name:  # a core may have its own needs
            gains = torch.linalg.svdvals(layer.weight)
            assert gains.max() - gains.min() < 1e-3 and gains.max() < 1.42 and not layer.bias.any()
    agent, features = lab.agent, lab.features()
    for head in [agent.actor.advantage if lab.is_dqn else agent.actor.net, agent.aux]:
        assert head(features).abs().max() < 0.2
    assert lab.is_dqn or agent.value(features, lab.runner.inputs).abs().max() < 0.2
