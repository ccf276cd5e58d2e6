"""DQN's replay: what is stored, and what is drawn."""

from collections import Counter

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, only, ours
from recurrent_rl.audit.tools import tags

pytestmark = only("dqn")


def counters(batch, where):
    return [column[keep].int().tolist() for column, keep in zip(batch.inputs.vector[..., 0].T, where.T, strict=True)]


@audit("Replay.sample", "Replay.choose")
@pytest.mark.parametrize("window", [1, 4, None])
def test_windows_stay_within_their_episode(script, window):
    """A window crosses an episode's end, is cut short for no reason, or lacks its last target's observation."""
    lab = Lab(script, env_kwargs={"lengths": [1, 3, 12]}, episodic_update_len=window, batch_size=64)
    lab.collect(19)
    trained = set()
    for batch in lab.batches():
        ends = batch.terminated.logical_and(batch.valid).any(0).tolist()
        for seen, steps, has_end in zip(
            counters(batch, batch.present), counters(batch, batch.valid), ends, strict=True
        ):
            assert steps and seen == list(range(steps[0], steps[-1] + 2))
            assert len(steps) == window or (has_end and len(steps) < (window or 99))
        trained |= set(tags(batch.inputs)[batch.valid].tolist())
    assert len(trained) == 3 * (1 + 3 + 12)


@audit("Replay.add", "Replay.read", "collect")
@pytest.mark.parametrize(("env", "actions"), [("Paid", "multi_start"), ("Masked", "discrete"), ("Recall", "discrete")])
def test_the_replay_gives_back_what_the_agent_saw(script, env, actions):
    """A stored step comes back with other inputs than it had: the previous action is rebuilt from the row before."""
    kwargs = {"actions": actions} | ({} if env == "Recall" else {"lengths": [1, 7, 3]})
    lab = Lab(script, env=env, env_kwargs=kwargs, buffer_size=30, prev_reward=True)
    for now in range(1, 26):  # the ring wraps twice
        lab.collect(1)
        oldest = max(now - 10, 0)
        found = lab.replay.read(*np.ogrid[oldest:now, :3]).inputs
        torch.testing.assert_close(found, torch.utils.data.default_collate(lab.seen[oldest:now]))


@audit("Replay.add", "Replay.choose")
@pytest.mark.parametrize("length", [150, 10**9])
def test_an_episode_longer_than_the_buffer_is_sampled_everywhere(script, length):
    """An episode that is under way or partly overwritten cannot be sampled at every offset, or gives stale steps."""
    flags = dict(num_envs=1, buffer_size=100, episodic_update_len=8, batch_size=256)
    lab = Lab(script, env_kwargs={"lengths": [length]}, **flags)
    lab.collect(151)
    windows = {tuple(window) for batch in lab.batches() for window in counters(batch, batch.valid)}
    assert windows >= {tuple(range(start, start + 8)) for start in range(51, 143)}
    assert {step for window in windows for step in window} == set(range(51, 150))


@audit("learn")
def test_a_warm_up_larger_than_the_buffer_is_refused(script, train):
    """A run whose warm-up cannot fit in its replay is allowed to start."""
    with pytest.raises(script.RunError, match=r"buffer-size.*learning-starts"):
        train(learning_starts=1000, buffer_size=100)


@audit("Replay.add", "Replay.sample")
def test_a_wrapped_replay_gives_only_real_stretches(script):
    """Once the ring has wrapped, a window joins steps that did not follow each other."""
    rng = np.random.default_rng(0)
    for _ in range(6):
        flags = dict(buffer_size=int(rng.integers(6, 60)), episodic_update_len=[None, 1, 5][rng.integers(3)])
        lab = Lab(script, env_kwargs={"lengths": rng.integers(1, 25, 4).tolist()}, **flags)
        lab.collect(2)
        for _ in range(30):
            lab.collect(1)
            batch, history = lab.sample(), torch.stack([tags(seen) for seen in lab.seen])
            for b in batch.valid.any(0).nonzero()[:, 0]:
                stretch = tags(batch.inputs)[batch.present[:, b], b]
                ((t, env),) = (history == stretch[0]).nonzero()
                assert torch.equal(history[t : t + len(stretch), env], stretch)
                assert (batch.inputs.vector[batch.present[:, b], b, 0].diff() == 1).all()
                assert not batch.valid[len(stretch) - 1 :, b].any()


@ours("Replay.choose")
def test_every_step_is_trained_about_equally_often(script):
    """Steps near an episode's ends, or in short episodes, are drawn less than half as often as others."""
    lab = Lab(script, env_kwargs={"lengths": [1, 3, 4, 5, 12]}, num_envs=1, episodic_update_len=4, batch_size=2000)
    lab.collect(30)
    batches = lab.batches() + lab.batches()
    counts = Counter(tag for batch in batches for tag in tags(batch.inputs)[batch.valid].tolist())
    assert len(counts) == 25 and max(counts.values()) < 2 * min(counts.values())


@ours("Replay.choose")
@pytest.mark.parametrize(("lengths", "steps"), [([1], 48), ([2, 9], 35), ([999], 48)])
def test_a_batch_holds_as_many_steps_when_episodes_are_short(script, lengths, steps):
    """An update does not train on about --batch-size times --episodic-update-len steps, less some for padding."""
    lab = Lab(script, env_kwargs={"lengths": lengths}, episodic_update_len=8, batch_size=6)
    lab.collect(60)
    assert np.mean([batch.valid.sum() for batch in lab.batches()]) == pytest.approx(steps, rel=0.2)
