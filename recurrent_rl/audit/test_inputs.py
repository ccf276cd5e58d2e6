"""What goes into the network and comes out of it: normalisers, the previous action and the action's scale."""

import pytest
import torch
from torch.utils._pytree import tree_map

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, case, needs, only, ours, textbook
from recurrent_rl.audit.settings import takes
from recurrent_rl.audit.tools import close, spy


def show(lab, vectors):
    """Moves the encoder's statistics, as a rollout of these observations [n, 3] in one env would."""
    inputs = tree_map(lambda x: x[:1].expand(len(vectors), 1, *x.shape[1:]), lab.runner.inputs)
    lab.agent.encoder.update(inputs._replace(vector=vectors[:, None]), torch.ones(len(vectors), 1, dtype=torch.bool))


@audit("Spaces.env_action", "find_parts", "Runner.step")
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
    normaliser = script.Normaliser(2)
    x = torch.randn(500, 2) * torch.tensor([0.01, 5]) + 100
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
@needs("Box actions")
@ours("Spaces.env_action")
def test_an_action_starts_inside_its_one_bound(script):
    """With a single bound far from 0, a fresh policy's actions are all clipped, and so nothing can be learned."""
    spaces = Lab(script, env_kwargs={"actions": "one_bound"}).agent.spaces
    assert spaces.env_action(torch.tensor([[0.0, 0.0], [-2.0, 2.0]])).tolist() == [[6, -4], [5, -3]]


@ours("Spaces.previous", "Runner.step", "Encoder")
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
@textbook("learn", "Encoder", "Normaliser")
def test_observations_are_normalised_as_training_goes(script, train, monkeypatch):
    """The normaliser has not seen each real step once, or the network does not read the observation through it."""
    runners = spy(monkeypatch, script.Runner, "__init__")
    _, summary = train(env_kwargs={"offset": 100.0}, learning_rate=0.0)
    agent, runner = runners[0][0][2], Lab(script, env_kwargs={"offset": 100.0}).runner
    normaliser = agent.encoder.normaliser
    assert normaliser.count == summary["global_step"]
    assert ((normaliser.mean[:3] - torch.tensor([2.0, 0.0, 100.0])) / normaliser.std[:3]).abs().max() < 0.5
    assert agent.step(runner.inputs, runner.state)[0].abs().max() < 15


@needs("Normaliser")
@ours("Normaliser", "Encoder")
@pytest.mark.parametrize("sign", [1, -1])
def test_observations_are_compressed_beside_their_plain_copy(script, sign, monkeypatch):
    """The network does not get both x and asinh(x), so a 9999 drowns the usual readings, or large ones look alike."""
    lab, x = Lab(script), torch.randn(200, 3)
    x[::10, 0] = sign * 9999
    show(lab, x)
    both, calls = torch.cat([x, x.asinh()], dim=1), spy(monkeypatch, script.Normaliser, "forward")
    lab.features(lab.runner.inputs._replace(vector=x[:3]))
    close(calls[0][1], ((both - both.mean(0)) / both.std(0, correction=0))[:3])


@ours("Encoder.update")
def test_an_entry_that_never_varied_has_no_effect(script):
    """An entry that was constant in training, and so has untrained weights, changes the features when it moves."""
    lab, x = Lab(script), torch.randn(50, 3)
    x[:, 2] = 7
    show(lab, x)
    inputs = lab.runner.inputs
    moved = [lab.features(inputs._replace(vector=x[:3] + shift)) for shift in torch.eye(3)]
    plain = lab.features(inputs._replace(vector=x[:3]))
    assert [torch.equal(plain, features) for features in moved] == [False, False, True]


@ours("Normaliser")
def test_an_observations_unit_does_not_matter(script):
    """Small entries reach the network smaller than large ones do, as when a constant is added to their deviation."""
    features = []
    for unit in (1e-3, 1e-8):
        lab = Lab(script)
        show(lab, unit * torch.randn(50, 3))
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
        show(lab, 5 + 3 * torch.randn(9, 3))
    assert torch.equal(before, lab.features())


@needs("ImageEncoder")
@audit("ImageEncoder", "Encoder")
@pytest.mark.parametrize("frames", [[], [2]])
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


@needs("ImageEncoder")
@ours("Encoder.update", "ImageEncoder", "learn")
def test_a_dark_image_is_brightened(script, train, monkeypatch):
    """After some training, the brightest pixel so far does not reach every network's first convolution as 1."""
    runners, given = spy(monkeypatch, script.Runner, "__init__"), []
    flags = dict(env="Picture", env_kwargs={"frames": [], "brightest": 3})
    train(**flags, total_timesteps=24)
    agent, runner = runners[0][0][2], Lab(script, **flags).runner
    dimmer = runner.inputs._replace(pixels=runner.inputs.pixels // 3)
    for network in [agent, agent.target] if hasattr(agent, "target") else [agent]:
        network.encoder.update(tree_map(lambda x: x[None], dimmer), torch.ones(1, 3, dtype=torch.bool))
        convolution = next(module for module in network.modules() if isinstance(module, torch.nn.Conv2d))
        with convolution.register_forward_pre_hook(lambda module, args: given.append(args[0])):
            network.step(runner.inputs, runner.state)
        close(given[-1].unique(), torch.arange(4) / 3)
