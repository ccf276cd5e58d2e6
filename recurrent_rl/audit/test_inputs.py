"""What goes into the network and comes out of it: normalisers, the previous action and the action's scale."""

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab, audit, close, only, textbook, traits


@audit("Spaces.env_action", "describe")
def test_actions_stay_inside_their_space(script):
    """The env gets an action outside its space, or a step does not have exactly one log-probability."""
    boxes = ["uneven_box", "int_box", "scalar_box"] if "ppo" in traits(script) else []
    for name in ["start", "multi_start", "binary", *boxes]:
        lab = Lab(script, env_kwargs={"actions": name})
        rollout = lab.collect(30)  # the env checks each action
        assert lab.replay or rollout.logprob.shape == (30, 3)


@audit("Spaces.previous", "Runner.step")
def test_no_previous_action_differs_from_action_zero(script):
    """At an episode's first step the agent gets the same input as after action 0."""
    for actions in ["discrete", "box"] if "ppo" in traits(script) else ["discrete"]:
        lab = Lab(script, env_kwargs={"actions": actions})
        first = lab.runner.inputs.previous
        lab.runner.step(torch.zeros(3, 2) if actions == "box" else torch.zeros(3, 1).long(), lab.runner.state)
        assert not torch.equal(first, lab.runner.inputs.previous)


@audit("Spaces.previous")
def test_the_previous_reward_is_an_input_only_on_request(script):
    """The reward reaches the agent without --prev-reward, or does not with it."""
    for wanted in (False, True):
        labs = [Lab(script, env_kwargs={"rewards": [reward]}, prev_reward=wanted) for reward in (1.0, -2.0)]
        for lab in labs:
            lab.runner.step(torch.zeros(3, 1).long(), lab.runner.state)
        assert torch.equal(labs[0].runner.inputs.previous, labs[1].runner.inputs.previous) != wanted


@textbook("Normaliser")
def test_the_normaliser_matches_the_statistics_of_all_it_has_seen(script):
    """The running mean or deviation is not that of the data, or the output is not standardised by them."""
    torch.manual_seed(0)
    normaliser, x = script.Normaliser(2), torch.randn(500, 2) * torch.tensor([0.01, 5]) + 100
    for chunk in x.split([1, 0, 99, 400]):
        normaliser.update(chunk)
    torch.testing.assert_close(normaliser.mean, x.mean(0))
    torch.testing.assert_close(normaliser.std, x.std(0, correction=0), rtol=1e-3, atol=0)
    close(normaliser(x), (x - x.mean(0)) / x.std(0, correction=0), 1e-2)
    assert normaliser(torch.tensor([-1e6, 1e6])).tolist() == [-10, 10]


@only("ppo")
@textbook("Spaces.env_action", "Spaces.previous")
def test_box_actions_span_their_bounds(script):
    """The agent's -1, 0 and 1 are not the low bound, the middle and the high bound, or come back as something else."""
    spaces = Lab(script, env_kwargs={"actions": "uneven_box"}).agent.spaces
    action = torch.tensor([-1, 0, 0.5, 1])[:, None].expand(4, 6)
    env_action = spaces.env_action(action)
    close(torch.tensor(env_action[:, 0, :2]), torch.tensor([[-1, 0], [-0.5, 5], [-0.25, 7.5], [0, 10]]))
    close(torch.tensor(spaces.previous(env_action, np.zeros(4))[:, 1:3]).float(), action[:, :2])


@only("ppo", "current")
@textbook("Spaces.env_action")
def test_an_action_starts_inside_its_one_bound(script):
    """With a single bound far from 0, a fresh policy's actions are all clipped, and so nothing can be learned."""
    spaces = Lab(script, env_kwargs={"actions": "one_bound"}).agent.spaces
    assert spaces.env_action(torch.tensor([[0.0, 0.0], [-2.0, 2.0]])).tolist() == [[6, -4], [5, -3]]


@only("current")
@audit("Spaces.previous", "Runner.step", "Encoder")
@pytest.mark.parametrize("wanted", [True, False])
def test_the_previous_action_is_an_input_unless_turned_off(script, wanted):
    """The features do not depend on the action just taken, or still do with --no-prev-action."""
    features = []
    for action in (0, 3):
        lab = Lab(script, prev_action=wanted)
        lab.runner.step(torch.full((3, 1), action), lab.runner.state)
        features.append(lab.agent.step(lab.runner.inputs, lab.runner.state)[0])
    assert torch.equal(*features) != wanted


@textbook("learn", "Encoder", "Normaliser")
def test_observations_are_normalised_as_training_goes(script, train):
    """The normaliser has not seen each real step once, or the network does not read the observation through it."""
    folder, summary = train(env_kwargs={"offset": 100.0}, learning_rate=0.0)
    agent = script.load_agent(folder / "checkpoint.pt").agent
    normaliser, inputs = agent.encoder.normaliser, Lab(script, env_kwargs={"offset": 100.0}).runner.inputs
    assert normaliser.count == summary["global_step"]
    assert normaliser.mean.tolist() == pytest.approx([2, 0, 100], abs=0.3)
    assert agent.step(inputs, agent.initial_state(3))[0].abs().max() < 10


@only("current")
@textbook("Agent.move_normaliser", "Normaliser")
def test_an_observations_unit_does_not_matter(script):
    """Small entries reach the network smaller than large ones do, as when a constant is added to their deviation."""
    features = []
    for unit in (1.0, 1e-5):
        lab = Lab(script)
        lab.agent.move_normaliser(unit * torch.randn(50, 3))
        inputs = lab.runner.inputs._replace(vector=unit * torch.randn(3, 3))
        features.append(lab.agent.step(inputs, lab.runner.state)[0])
    close(*features, 1e-4)


@only("current")
@textbook("Encoder")
def test_observations_pass_as_they_are_when_asked(script):
    """The normaliser's statistics reach the network despite --no-norm-obs."""
    lab = Lab(script, norm_obs=False)
    before = lab.agent.step(lab.runner.inputs, lab.runner.state)[0]
    for _ in range(2):
        lab.agent.move_normaliser(5 + 3 * torch.randn(9, 3))
    assert torch.equal(before, lab.agent.step(lab.runner.inputs, lab.runner.state)[0])


@only("current")
@audit("learn", "Agent.move_normaliser", "Encoder.undo_move")
@pytest.mark.parametrize("keep", [True, False])
def test_only_the_optimiser_changes_policy_and_values(script, train, monkeypatch, keep):
    """At a learning rate of 0 the outputs still drift as the normalisers move, or do not with --no-keep-outputs."""
    lab, outputs, end_iteration = Lab(script, env="Drift"), [], script.Run.end_iteration
    inputs = lab.runner.inputs

    @torch.no_grad()
    def note_outputs(run, *args):
        agent = run.agent
        nets = [agent, agent.target] if lab.replay else [agent]
        features, lab.agent = [net.step(inputs, agent.initial_state(3))[0] for net in nets], agent
        if lab.replay:
            values = torch.stack([100 * net.actor(x, inputs.mask) for net, x in zip(nets, features, strict=True)])
        else:
            values = lab.value(features[0], inputs)
        outputs.append([torch.stack(features), values * agent.return_normaliser.std])
        end_iteration(run, *args)

    monkeypatch.setattr(script.Run, "end_iteration", note_outputs)
    train(env="Drift", env_kwargs={"rewards": [1.0, 1.0, -4.0, 9.0]}, learning_rate=0.0, keep_outputs=keep)
    assert [torch.allclose(a, b, atol=1e-3) for a, b in zip(outputs[0], outputs[-1], strict=True)] == [keep, keep]


@only("current")
@audit("ImageEncoder", "Encoder")
def test_an_image_reaches_the_cnn_unscrambled(script):
    """The first convolution does not get each frame's colours as channels, from 0 to 1, or learning sees others."""
    lab, given = Lab(script, False, env="Picture"), []
    convolution = next(module for module in lab.agent.modules() if isinstance(module, torch.nn.Conv2d))
    with convolution.register_forward_pre_hook(lambda module, args: given.append(args[0])):
        lab.agent.step(lab.runner.inputs, lab.runner.state)
    close(given[0], lab.runner.inputs.pixels.view(3, 2, 28, 36, 3).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255)
    inputs, state, real = lab.runner.inputs, lab.runner.state, torch.tensor([True, False, True])
    learned = lab.agent(type(inputs)(*(x[None] for x in inputs)), state, real[None])
    close(learned[0, real], lab.agent.step(inputs, state)[0][real])
