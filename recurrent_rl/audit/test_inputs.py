"""What goes into the network and comes out of it: normalisers, the previous action and the action's scale."""

import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, case, needs, only, ours, textbook
from recurrent_rl.audit.settings import takes
from recurrent_rl.audit.tools import close, normaliser_of, spy


@audit("Spaces.env_action", "describe", "Runner.step")
def test_actions_stay_inside_their_space(script):
    """The env gets an action outside its space, or a step does not have exactly one log-probability."""
    names = ["start", "multi_start", "binary", "bounded_box", "uneven_box", "int_box", "scalar_box"]
    for name in filter(lambda name: takes(script, name), names):
        lab = Lab(script, env_kwargs={"actions": name})
        rollout = lab.collect(30)  # the env checks each action
        assert lab.is_dqn or rollout.logprob.shape == (30, 3)


@audit("Spaces.previous", "Runner.step")
@pytest.mark.parametrize("actions", ["discrete", case("box", needing="Box actions")])
def test_no_previous_action_differs_from_action_zero(script, actions):
    """At an episode's first step the agent gets the same input as after action 0."""
    lab = Lab(script, env_kwargs={"actions": actions})
    for number in (0, 1):
        lab.runner.step(torch.full((3, 2), float(number)) if actions == "box" else lab.choice(number), lab.runner.state)
    first, after_zero, after_one = (inputs.previous for inputs in lab.seen)
    if torch.equal(after_zero, after_one):
        pytest.skip("the previous action is no input")
    assert not torch.equal(first, after_zero)


@needs("--prev-reward")
@audit("Spaces.previous", "Runner.step")
def test_the_previous_reward_is_an_input_only_on_request(script):
    """The reward reaches the agent without --prev-reward, or does not with it."""
    for wanted in (False, True):
        labs = [Lab(script, env_kwargs={"rewards": [reward]}, prev_reward=wanted) for reward in (1.0, -2.0)]
        for lab in labs:
            lab.runner.step(lab.choice(0), lab.runner.state)
        assert torch.equal(labs[0].runner.inputs.previous, labs[1].runner.inputs.previous) != wanted


@needs("Normaliser")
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
@needs("Box actions")
@textbook("Spaces.env_action", "Spaces.previous", "Runner.step")
def test_box_actions_span_their_bounds(script, monkeypatch):
    """The agent's -1, 0 and 1 are not the low bound, the middle and the high bound, or come back as something else."""
    lab = Lab(script, env_kwargs={"actions": "bounded_box"}, num_envs=5)
    action, steps = torch.tensor([-1, 0, 0.5, 1, 3])[:, None].expand(5, 6), spy(monkeypatch, lab.runner.envs, "step")
    lab.runner.step(action, lab.runner.state)
    (env_action,), _ = steps[0]
    close(torch.tensor(env_action[:, 0, :2]), torch.tensor([[-1, 0], [-0.5, 5], [-0.25, 7.5], [0, 10], [0, 10]]))
    if (previous := lab.runner.inputs.previous).any():
        close(previous[:, 1:7], action.clamp(max=1))


@only("ppo")
@needs("unbounded Box actions")
@ours("Spaces.env_action")
def test_an_action_starts_inside_its_one_bound(script):
    """With a single bound far from 0, a fresh policy's actions are all clipped, and so nothing can be learned."""
    spaces = Lab(script, env_kwargs={"actions": "one_bound"}).agent.spaces
    assert spaces.env_action(torch.tensor([[0.0, 0.0], [-2.0, 2.0]])).tolist() == [[6, -4], [5, -3]]


@ours("Spaces.previous", "Runner.step", "Encoder", "Agent.encode")
@pytest.mark.parametrize("wanted", [True, case(False, needing="--prev-action")])
def test_the_previous_action_is_an_input_unless_turned_off(script, wanted):
    """The features do not depend on the action just taken, or still do with --no-prev-action."""
    features = []
    for action in (0, 3):
        lab = Lab(script, prev_action=wanted)
        lab.runner.step(lab.choice(action), lab.runner.state)
        features.append(lab.features())
    assert torch.equal(*features) != wanted


@needs("Normaliser")
@textbook("learn", "Encoder", "Agent.encode", "Normaliser")
def test_observations_are_normalised_as_training_goes(script, train, monkeypatch):
    """The normaliser has not seen each real step once, or the network does not read the observation through it."""
    runners = spy(monkeypatch, script.Runner, "__init__")
    _, summary = train(env_kwargs={"offset": 100.0}, learning_rate=0.0)
    agent, runner = runners[0][0][2], Lab(script, env_kwargs={"offset": 100.0}).runner
    assert normaliser_of(agent).count == summary["global_step"]
    assert normaliser_of(agent).mean.tolist() == pytest.approx([2, 0, 100], abs=0.3)
    assert agent.step(runner.inputs, runner.state)[0].abs().max() < 10


@ours("Agent.move_normaliser", "Normaliser")
@pytest.mark.parametrize("sign", [1, -1])
def test_a_wild_reading_does_not_spoil_the_statistics(script, sign):
    """A reading far outside the middle nine tenths is not drawn in, to three times their width beyond them."""
    agent, x = Lab(script).agent, torch.linspace(0, 1, 201)[:, None].repeat(1, 3)
    x[-1, 0] = 1e6
    x[:, 1] = torch.arange(201) == 7  # a rare category is no wild reading
    agent.move_normaliser(sign * x)
    x[-1, 0] = 0.95 + 3 * 0.9
    close(normaliser_of(agent).mean, sign * x.mean(0))
    close(normaliser_of(agent).std, x.std(0, correction=0))


@ours("Agent.move_normaliser")
def test_an_entry_that_never_varied_has_no_effect(script):
    """An entry that was constant in training, and so has untrained weights, changes the features when it moves."""
    lab, x = Lab(script), torch.randn(50, 3)
    x[:, 2] = 7
    lab.agent.move_normaliser(x)
    inputs = lab.runner.inputs
    moved = [lab.features(inputs._replace(vector=x[:3] + shift)) for shift in torch.eye(3)]
    plain = lab.features(inputs._replace(vector=x[:3]))
    assert [torch.equal(plain, features) for features in moved] == [False, False, True]


@ours("Agent.move_normaliser", "Normaliser")
def test_an_observations_unit_does_not_matter(script):
    """Small entries reach the network smaller than large ones do, as when a constant is added to their deviation."""
    features = []
    for unit in (1.0, 1e-5):
        lab = Lab(script)
        lab.agent.move_normaliser(unit * torch.randn(50, 3))
        inputs = lab.runner.inputs._replace(vector=unit * torch.randn(3, 3))
        features.append(lab.features(inputs))
    close(*features, 1e-4)


@needs("--norm-obs")
@ours("Encoder")
def test_observations_pass_as_they_are_when_asked(script):
    """The normaliser's statistics reach the network despite --no-norm-obs."""
    lab = Lab(script, norm_obs=False)
    before = lab.features()
    for _ in range(2):
        lab.agent.move_normaliser(5 + 3 * torch.randn(9, 3))
    assert torch.equal(before, lab.features())


@needs("--keep-outputs")
@ours("learn", "Agent.move_normaliser", "Encoder.undo_move")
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
    flags = dict(learning_rate=0.0, keep_outputs=keep, centre_rewards=False, guard_inputs=False)
    train(env="Drift", env_kwargs={"rewards": [1.0, 1.0, -4.0, 9.0]}, **flags)
    assert [torch.allclose(a, b, atol=1e-3) for a, b in zip(outputs[0], outputs[-1], strict=True)] == [keep, keep]


@needs("ImageEncoder")
@audit("ImageEncoder", "Encoder")
@pytest.mark.parametrize("frames", [[], case([2], needing="--frame-stack")])
def test_an_image_reaches_the_cnn_unscrambled(script, frames):
    """The first convolution does not get each frame's colours as channels, from 0 to 1, or learning sees others."""
    lab, given = Lab(script, False, env="Picture", env_kwargs={"frames": frames}), []
    convolution = next(module for module in lab.agent.modules() if isinstance(module, torch.nn.Conv2d))
    with convolution.register_forward_pre_hook(lambda module, args: given.append(args[0])):
        lab.agent.step(lab.runner.inputs, lab.runner.state)
    close(given[0], lab.runner.inputs.pixels.view(3, -1, 28, 36, 3).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255)
    inputs, state, real = lab.runner.inputs, lab.runner.state, torch.tensor([True, False, True])
    learned = lab.agent(type(inputs)(*(x[None] for x in inputs)), state, real[None])
    close(learned[0, real], lab.agent.step(inputs, state)[0][real])
