"""Observation and action spaces, NoVel ids and vector modes."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import SPACES, AnySpace, Keyed
from helpers import evaluate, one_script, resume, two_scripts

from recurrent_rl.audit.lab import Lab, checkpoint, same_weights, scalars, tiny

IMAGES = {"channels_last": 1, "channels_first": 1, "grey": 1, "nested": 2, "float_picture": 1, "stack": 1}


def reading(script, space):
    return script.as_observed(script.find_parts(space, [])[0], np.zeros(space.shape), 1)


@two_scripts
@pytest.mark.parametrize("name", sorted(SPACES.keys() - {"sequence", "text"}))
def test_every_observation_space_trains_and_loads(script, train, name):
    folder, _ = train(env="AnySpace", env_kwargs={"observations": name}, total_timesteps=48)
    assert min(scalars(folder)["losses/grad_norm"].values()) > 0
    policy, env = script.load_agent(folder / "checkpoint.pt"), AnySpace(name)
    assert env.action_space.contains(policy(env.reset(seed=0)[0]))
    assert len(policy.agent.encoder.cnns) == IMAGES.get(name, 0)


@one_script
def test_categories_are_one_hot_from_their_start(script):
    flat = script.find_parts(SPACES["multi_start"], [])[0].flatten(np.array([[6, -1], [3, 9]]))
    assert flat.tolist() == [[0, 1, 1, 0, 0, 0, 0, 0, 1, 1]]


@one_script
def test_a_small_grid_of_bytes_is_read_bit_by_bit(script):
    part = reading(script, SPACES["grid"])
    grids = np.zeros((2, 7, 7, 3), np.uint8)
    grids[0, 0, 0, 0], grids[1, 0, 0, 1] = 5, 134
    flat = part.flatten(grids)
    assert flat.shape == (2, part.sizes.sum())
    assert [row.nonzero()[0].tolist() for row in flat] == [[5, 7], [8, 13, 14]]


@two_scripts
def test_images_stay_bytes_and_padding_is_not_convolved(script):
    lab, rows = Lab(script, env="AnySpace", env_kwargs={"observations": "grey"}, ppo=dict(num_minibatches=1)), []
    lab.collect(9)
    batch = lab.batches()[0]
    real = batch.present if lab.replay else batch.valid
    with lab.agent.encoder.cnns[0].register_forward_hook(lambda module, args, out: rows.append(len(out))):
        lab.loss(batch)
    assert batch.inputs.pixels.dtype == torch.uint8 and rows == [real.sum()] and not real.all()


@one_script
def test_channels_first_and_last_give_the_same_picture(script):
    image = torch.randint(256, (2, 32, 40, 3), dtype=torch.uint8)
    last, first = script.ImageEncoder([32, 40, 3], 8), script.ImageEncoder([3, 32, 40], 8)
    first.load_state_dict(last.state_dict())
    brightest = torch.tensor(255.0)
    expected = last(image.flatten(1), brightest)
    torch.testing.assert_close(first(image.permute(0, 3, 1, 2).flatten(1), brightest), expected)


@one_script
def test_text_is_dropped(script, train):
    folder, _ = train(env="minigrid:MiniGrid-MemoryS7-v0", vector_mode="async", eval_episodes=2, eval_max_steps=5)
    assert [part["path"] for part in checkpoint(folder)["spaces"]] == [["direction"], ["image"], []]


@one_script
@pytest.mark.filterwarnings("error::UserWarning", "error:.*out of date")
@pytest.mark.parametrize(
    ("env_id", "base", "hidden"),
    [
        ("CartPoleNoVel-v1", "CartPole-v1", [1, 3]),
        ("PendulumNoVel-v1", "Pendulum-v1", [2]),
        ("MountainCarNoVel-v0", "MountainCar-v0", [1]),
        ("MountainCarContinuousNoVel-v0", "MountainCarContinuous-v0", [1]),
        *((f"LunarLander{c}NoVel-v{v}", f"LunarLander{c}-v3", [2, 3, 5]) for c in ("", "Continuous") for v in "23"),
    ],
)
def test_novel_hides_the_velocities_and_nothing_else(script, env_id, base, hidden):
    with script.open_envs(script.Args(env_id=env_id, num_envs=1)) as slots:
        envs = [gym.make(base), script.make_env(env_id), slots]
        action = envs[0].action_space.sample()
        for env in envs:
            env.reset(seed=3)
        full, single, vector = (env.step(a)[0] for env, a in zip(envs, [action, action, action[None]], strict=True))
    assert full[hidden].all()
    full[hidden] = 0
    assert full.tobytes() == single.tobytes() == vector.tobytes()  # bytes, because -0.0 would give the sign away


@one_script
def test_async_gives_the_same_run_as_sync(script, train):
    (a, first), (b, second) = (train(env="CartPoleNoVel-v1", vector_mode=m, eval_episodes=4) for m in ("sync", "async"))
    assert same_weights(checkpoint(a), checkpoint(b)) and first["eval_return_mean"] == second["eval_return_mean"]


@one_script
def test_async_workers_do_not_share_the_global_generator(script):
    rewards = []
    for _ in range(2):
        with script.open_envs(script.Args(env_id="envs:Paid-v0", num_envs=2, vector_mode="async")) as envs:
            envs.reset(seed=[0, 0])
            rewards.append(envs.step(np.ones(2, int))[1].tolist())
    assert rewards[0] == rewards[1] and rewards[0][0] != rewards[0][1]


@one_script
def test_native_cartpole_trains_with_its_velocities_hidden(script):
    flags = dict(num_envs=32, total_timesteps=25_000, run_dir="run", eval_episodes=16, cuda=False)
    summary = script.train(script.Args(env_id="CartPoleNoVel-v1", vector_mode="native", **flags))
    assert (checkpoint("run")["agent"]["encoder.normaliser.mean"] == 0).tolist() == [False, True] * 4
    assert summary["eval_return_sampled"] > 30  # an untrained agent gets 22


@one_script
@pytest.mark.parametrize("mode", [None, "SAME_STEP", "DISABLED"])
def test_a_native_env_must_say_that_it_resets_on_the_next_step(script, train, mode):
    assert train(env="Native", env_kwargs={"mode": "NEXT_STEP"}, vector_mode="native")[1]["global_step"] >= 120
    with pytest.raises(script.RunError, match="autoreset_mode"):
        train(env="Native", env_kwargs={"mode": mode}, vector_mode="native")


@one_script
def test_a_table_of_numbers_is_no_picture(script):
    kinds = [
        ((-np.inf, np.inf, (50, 30)), "real"),
        ((-1e10, 1e10, (30, 30)), "real"),
        ((0, 1e4, (30, 30)), "real"),
        ((-10, 10, (30, 30)), "real"),
        ((0, 65535, (30, 30), np.uint16), "image"),
        ((0, 1, (50, 30)), "image"),
        ((-np.inf, np.inf, (3, 32, 32)), "image"),
        ((0, 1, (8, 8, 3)), "real"),
    ]
    assert [reading(script, gym.spaces.Box(*box)).kind for box, _ in kinds] == [kind for _, kind in kinds]
    loose = reading(script, gym.spaces.Box(-1e10, 1e10, (3, 32, 32)))
    assert np.ptp(loose.flatten(np.linspace(0, 1, 3 * 32 * 32))) == 255  # and is not scaled to a constant


@one_script
def test_a_checkpoint_keeps_its_reading_of_a_space(script, train, monkeypatch):
    with monkeypatch.context() as other_rule:
        as_picture = script.Part("image", [], [28, 28], "float32", [-1e3], [1e3])
        other_rule.setattr(script, "as_observed", lambda *_: as_picture)
        folder, summary = train(env="AnySpace", env_kwargs={"observations": "loose_table"}, total_timesteps=9)
    resume(script, folder, total_timesteps=30)
    assert checkpoint(folder)["spaces"][0]["kind"] == "image"
    assert script.read_spaces(script.Args(**summary["args"])).parts[0].kind == "real"


@one_script
def test_a_small_picture_takes_no_more_weights_than_a_larger_one(script):
    def weights(side):
        args = script.Args(**tiny(script, env="Sized", env_kwargs={"side": side}, lstm_size=64))
        return sum(p.numel() for p in script.Agent(script.read_spaces(args), args).parameters())

    assert max(map(weights, range(4, 32))) <= weights(32)


@one_script
@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("keys", Keyed.KEYS)
def test_a_dict_with_any_kind_of_key_trains_and_loads(script, train, keys, frames):
    folder, summary = train(env="Keyed", env_kwargs={"keys": keys}, eval_episodes=2, frame_stack=frames)
    assert evaluate(script, folder)["eval_returns"] == summary["eval_returns"]
    policy = script.load_agent(folder / "checkpoint.pt")
    assert policy(script.make_agent_env(policy.agent.args).reset(seed=0)[0]) in range(4)
