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


def test_the_mask_that_is_announced_is_the_one_that_is_obeyed(script, train, monkeypatch, capsys):
    show = Masked.show

    def show_both(self, obs, ended):  # the observation's mask is the wrong one
        return show(self, obs, ended)[0] | {"action_mask": self.mask | True}, {"action_mask": self.mask}

    monkeypatch.setattr(Masked, "show", show_both)
    train(env="Masked", env_kwargs={"how": "dict"})
    assert "read from info['action_mask']" in capsys.readouterr().out


def test_the_video_respects_the_mask(script, train):
    assert list(train(env="Masked", eval_episodes=1, capture_video=True)[0].glob("videos/*/*.mp4"))


@only("ppo")
@pytest.mark.parametrize("env", ["LunarLanderNoVel-v2", "PendulumNoVel-v1"])
def test_without_masks_the_run_is_that_of_ppo_lstm(script, train, capsys, env):
    folder, summary = train(env=env, eval_episodes=1)
    assert capsys.readouterr().out.count("no action mask") == 1
    plain = ppo_lstm.train(ppo_lstm.Args(**tiny(ppo_lstm, env=env, eval_episodes=1, run_dir="plain")))
    assert same_weights(checkpoint(folder), checkpoint("plain"))
    assert summary["eval_return_mean"] == plain["eval_return_mean"]
