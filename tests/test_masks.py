"""Action masks, in ppo_lstm_masked.py and dqn_lstm_episodic.py. The Masked env raises on any illegal action."""

import pytest
from envs import Masked

import ppo_lstm
from recurrent_rl.audit.lab import checkpoint, only, same_weights, tiny

pytestmark = only("masks")


def test_a_masked_policy_refuses_to_act_without_a_mask(script, train):
    policy = script.load_agent(train(env="Masked")[0] / "checkpoint.pt")
    with pytest.raises(script.RunError, match="action_mask"):
        policy(Masked().reset(seed=0)[0])


@only("ppo")
def test_the_video_respects_the_mask(script, train):
    assert list(train(env="Masked", eval_episodes=1, capture_video=True)[0].glob("videos/*/*.mp4"))


@only("ppo")
@pytest.mark.parametrize("env", ["CartPoleNoVel-v1", "PendulumNoVel-v1"])
def test_without_masks_the_run_is_that_of_ppo_lstm(script, train, capsys, env):
    folder, summary = train(env=env, eval_episodes=1)
    assert capsys.readouterr().out.count("no action mask") == 1
    plain = ppo_lstm.train(ppo_lstm.Args(**tiny(ppo_lstm, env=env, eval_episodes=1, run_dir="plain")))
    assert same_weights(checkpoint(folder), checkpoint("plain"))
    assert summary["eval_return_mean"] == plain["eval_return_mean"]


def test_the_mask_in_info_comes_before_the_one_in_the_observation(script, train, monkeypatch):
    show = Masked.show

    def show_both(self, obs, ended):  # the observation's mask is the wrong one
        return show(self, obs, ended)[0] | {"action_mask": self.mask | True}, {"action_mask": self.mask}

    monkeypatch.setattr(Masked, "show", show_both)
    assert train(env="Masked", env_kwargs={"how": "dict"}, eval_episodes=3)[1]["eval_returns"] == [5] * 3


def test_a_tuple_of_masks_that_is_gone_after_a_time_limit_is_obeyed(script, train):
    assert train(env="AwkwardMask", eval_episodes=3)[1]["eval_returns"] == [5] * 3


@only("ppo")
@pytest.mark.parametrize("how", ["method", "info", "dict"])
def test_async_workers_report_their_masks(script, train, how):
    (sync, _), (forked, _) = (train(env="Masked", env_kwargs={"how": how}, vector_mode=m) for m in ("sync", "async"))
    assert same_weights(checkpoint(sync), checkpoint(forked))


@only("ppo")
@pytest.mark.parametrize("how", ["method", "info", "dict"])
def test_a_script_without_masks_says_that_it_ignores_one(script, capsys, how):
    flags = dict(env_id="envs:Masked-v0", env_kwargs={"how": how})
    assert script.read_spaces(script.Args(**flags)).masked and not capsys.readouterr().out
    assert not ppo_lstm.read_spaces(ppo_lstm.Args(**flags)).masked
    assert "ppo_lstm_masked.py" in capsys.readouterr().out


def test_a_mask_is_refused_by_a_policy_that_was_trained_without(script, train):
    policy = script.load_agent(train()[0] / "checkpoint.pt")
    with pytest.raises(script.RunError, match="got an action mask"):
        policy(Masked().reset(seed=0)[0], action_mask=[1, 0, 0, 0])
