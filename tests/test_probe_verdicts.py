"""Each of the probe's envs tells a right learner from a wrong one, and the judge does not outrun its evidence."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from tabular_trainer import train

from benchmarks import probe as proof
from benchmarks import store
from recurrent_rl.probe import envs
from recurrent_rl.probe._catalogue import PROBES
from recurrent_rl.probe._judge import FAILED, OK, UNSURE, Episode, judge

DISCRETE = [name for name in PROBES if name != "bounds"]


def env_id(name):
    return f"recurrent_rl.probe.envs:{PROBES[name].env_name}"


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    (path := tmp_path / "record").touch()
    monkeypatch.setenv(envs._RECORD_VARIABLE, str(path))
    return lambda: [Episode.parse(line) for line in path.read_text().splitlines()]


def verdict_of_table(name, recorded, **settings):
    steps = PROBES[name].steps
    train(env_id(name), steps, **settings)
    return judge(PROBES[name], recorded(), steps)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_right_learner_is_ok(name, recorded):
    assert verdict_of_table(name, recorded, gamma=0.999).word == OK


@pytest.mark.parametrize("name", ["time-limit", "termination", "late-reward"])
def test_a_short_horizon_is_no_fault(name, recorded):
    assert verdict_of_table(name, recorded, gamma=0.9).word == OK


@pytest.mark.parametrize(
    ("name", "fault"),
    [*zip(DISCRETE, DISCRETE, strict=True), ("time-limit", "reset-value"), ("termination", "endless")],
)
def test_a_wrong_learner_fails_with_the_cause(name, fault, recorded):
    verdict = verdict_of_table(name, recorded, fault=fault)
    assert verdict.word == FAILED and PROBES[name].cause in verdict.reason


@pytest.mark.parametrize(
    ("action", "word"),
    [([-0.5, 5], OK), ([0.2500001, 2], OK), ([0.3, 3], FAILED), ([0, 1.9], FAILED), ([np.nan, 3], FAILED)],
)
def test_one_action_outside_the_bounds_fails(action, word, recorded):
    env = gym.make(env_id("bounds"))
    for episode in range(60):
        env.reset(seed=episode)
        for t in range(4):
            env.step(np.array(action if (episode, t) == (0, 1) else [0, 3], np.float32))
    assert judge(PROBES["bounds"], recorded(), 240).word == word


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("name", PROBES)
def test_the_envs_keep_to_gymnasiums_interface(name):
    env = gym.make(env_id(name), render_mode=None).unwrapped
    if name != "leak":  # whose reward depends on the episode before, whatever the seed
        check_env(env, skip_render_check=True)
    env.reset(seed=0)
    env = pickle.loads(pickle.dumps(env))
    with pytest.raises(gym.error.ResetNeeded):
        for _ in range(25):
            obs, *_, info = env.step(env.action_space.sample())
            assert obs in env.observation_space
            assert name == "bounds" or info["action_mask"].tolist() == env.action_masks().tolist()


def test_subprocesses_share_one_record(recorded):
    vector = gym.make_vec(env_id("rare-reward"), 3, vectorization_mode="async")
    vector.reset(seed=0)
    for _ in range(200):  # every second step is a reset
        vector.step(np.array([1, 1, 0]))
    episodes = recorded()  # before any env is closed
    vector.close()
    assert len(episodes) == 300 and len({episode.env for episode in episodes}) == 3
    assert sum(episode.right for episode in episodes) == 200


def played(n, share, env="training", seed=0):
    rng = np.random.default_rng(seed)
    return [Episode(env, str(rng.random()), 5, bool(rng.random() < share)) for _ in range(n)]


def test_a_long_evaluation_without_memory_raises_no_alarm():
    episodes = played(4000, 0.95) + played(40_000, 0.5, "evaluation")
    assert judge(PROBES["memory"], episodes, 20_000).word == OK


def test_a_good_evaluation_does_not_hide_what_training_showed():
    episodes = played(4000, 0.5) + played(4000, 1.0, "evaluation")
    assert judge(PROBES["memory"], episodes, 20_000).word == FAILED


@pytest.mark.parametrize(
    ("name", "episodes", "why"),
    [
        ("memory", [], "no episode"),
        ("memory", played(100, 1.0), "Too few"),
        ("memory", played(1, 1.0) * 4000, "same seed"),
        ("memory", played(4000, 0.6), "not clearly"),
        ("time-limit", played(3000, 0.05) + played(1000, 0.25, seed=1), "rising"),
        ("masks", played(10, 1.0), "too few"),
    ],
)
def test_thin_evidence_gives_no_verdict(name, episodes, why):
    verdict = judge(PROBES[name], episodes, 20_000)
    assert verdict.word == UNSURE and why in verdict.reason


def test_guessing_is_never_a_leak_even_where_envs_share_a_seed():
    for seed in range(10):
        assert judge(PROBES["leak"], played(10_000, 0.5, seed=seed), 50_000).word == OK
        repeated = [episode for episode in played(300, 0.5, seed=seed) for _ in range(32)]
        assert judge(PROBES["leak"], repeated, 48_000).word != FAILED


def test_the_page_says_what_the_code_and_the_records_say():
    page = proof.PAGE.read_text()
    assert proof.filled(page) == page, "run python -m benchmarks.probe"
    assert [name for name, probe in PROBES.items() if f"| `{name}` | {probe.steps:,} |" not in page] == []
    assert {record["name"] for record in store.load("probe")} <= set(proof.CASES)
