"""DQN's replay: what is stored, and what is drawn."""

from collections import Counter

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, needs, only, ours, textbook
from recurrent_rl.audit.scripts import refusals
from recurrent_rl.audit.tools import spy, tags

pytestmark = only("dqn")


def counters(batch, where):
    return [column[keep].int().tolist() for column, keep in zip(batch.inputs.vector[..., 0].T, where.T, strict=True)]


@audit("Replay.sample", "Replay.choose")
@pytest.mark.parametrize("burn_in", [0, 2, 10])
def test_windows_and_burn_in_stay_within_the_episode(script, burn_in):
    """A burn-in has the wrong length or crosses an episode's start, or some steps are never trained."""
    lab = Lab(script, env_kwargs={"lengths": [1, 3, 12]}, burn_in=burn_in, episodic_update_len=4, batch_size=64)
    lab.collect(19)
    trained = set()
    for batch in lab.batches():
        for whole, window in zip(counters(batch, batch.present), counters(batch, batch.valid), strict=True):
            assert window, "a sequence has no step to train"
            assert whole == list(range(max(window[0] - burn_in, 0), whole[-1] + 1))
            assert len(window) == 4 or window[0] == 0 or window[-1] == whole[-1] - 1  # cut only by an end
        trained |= set(tags(batch.inputs)[batch.valid].tolist())
    assert len(trained) == 3 * (1 + 3 + 12)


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


@audit("check_args", "learn")
def test_a_warm_up_larger_than_the_buffer_is_refused(script, train):
    """A run whose warm-up cannot fit in its replay is allowed to start."""
    with pytest.raises(refusals(script), match=r"learning-starts.*buffer-size"):
        train(learning_starts=1000, buffer_size=100)


@audit("Replay.add", "Replay.sample")
def test_a_wrapped_replay_gives_only_real_stretches(script):
    """Once the ring has wrapped, a window joins steps that did not follow each other."""
    rng = np.random.default_rng(0)
    for _ in range(8):
        flags = dict(buffer_size=int(rng.integers(6, 60)), episodic_update_len=[None, 1, 5][rng.integers(3)])
        lab = Lab(script, env_kwargs={"lengths": rng.integers(1, 25, 4).tolist()}, **flags)
        lab.collect(2)
        for _ in range(40):
            lab.collect(1)
            batch, history = lab.sample(), torch.stack([tags(seen) for seen in lab.seen])
            for b in batch.valid.any(0).nonzero()[:, 0]:
                stretch = tags(batch.inputs)[batch.present[:, b], b]
                ((t, env),) = (history == stretch[0]).nonzero()
                assert torch.equal(history[t : t + len(stretch), env], stretch)
                assert (batch.inputs.vector[batch.present[:, b], b, 0].diff() == 1).all()
                assert not batch.valid[len(stretch) - 1 :, b].any()


@needs("--priority-alpha")
@textbook("Replay.choose", "Replay.prioritise")
@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_whole_episodes_are_drawn_by_priority_and_weights_undo_it(script, alpha):
    """Episodes are not drawn by their TD error to the power alpha, or the importance weights do not undo that."""
    flags = dict(num_envs=1, episodic_update_len=None, batch_size=4000, priority_alpha=alpha)
    lab = Lab(script, env_kwargs={"lengths": [2, 10]}, **flags)
    lab.collect(14)
    batch, episodes = lab.replay.sample(1.0, torch.device("cpu"))
    lab.replay.prioritise(episodes, batch.valid * torch.where(batch.valid.sum(0) == 2, 9.0, 1.0), batch.valid)
    batch = lab.sample()
    short = batch.valid.sum(0) == 2
    assert short.float().mean().item() == pytest.approx(0.9 if alpha else 0.5, abs=0.03)
    assert (batch.weight * short).mean().item() == pytest.approx(0.5, abs=0.03)
    assert (lab.sample(beta=0.5).weight.max() ** 2).item() == pytest.approx(batch.weight.max().item(), rel=0.1)


@ours("Replay.choose")
def test_every_step_is_trained_equally_often(script):
    """Without priorities, steps near an episode's ends, or in short episodes, are drawn more or less than others."""
    flags = dict(num_envs=1, episodic_update_len=4, batch_size=4000, priority_alpha=0.0)
    lab = Lab(script, env_kwargs={"lengths": [1, 3, 4, 5, 12]}, **flags)
    lab.collect(34)
    counts = Counter(tag for batch in lab.batches()[:4] for tag in tags(batch.inputs)[batch.valid].tolist())
    assert len(counts) == 27 and max(counts.values()) < 1.2 * min(counts.values())


@ours("Replay.choose")
def test_importance_weights_are_bounded(script):
    """An episode with a tiny priority gets a huge weight, or is never drawn again."""
    lab = Lab(script, env_kwargs={"lengths": [3]}, batch_size=2000, priority_alpha=1.0)
    lab.collect(8)
    batch, episodes = lab.replay.sample(1.0, torch.device("cpu"))
    error = torch.where(torch.as_tensor(episodes[1]) == 0, 1e-3, 1.0) * batch.valid
    lab.replay.prioritise(episodes, error, batch.valid)
    assert 5 < lab.sample().weight.max() <= 11


@needs("--priority-alpha")
@textbook("update", "Replay.prioritise", "Replay.add")
def test_priorities_follow_the_td_errors(script, monkeypatch):
    """An update does not set priorities to 0.9 of the largest error plus 0.1 of the mean, or new episodes lag."""
    flags = dict(episodic_update_len=None, priority_alpha=0.6, reward_scale=1.0, batch_size=64)
    lab = Lab(script, env_kwargs={"lengths": [4], "rewards": [3.0]}, **flags)
    lab.collect(10)
    assert lab.priorities()[1].min() > 0
    draws, losses = spy(monkeypatch, lab.replay, "sample"), spy(monkeypatch, script, "dqn_loss")
    lab.update(torch.optim.SGD(lab.trained(), lr=0), beta=0.5)
    (beta, _), (_, episodes) = draws[0]
    error, priority = losses[0][1][2].numpy(), lab.priorities()
    assert beta == 0.5 and priority[episodes] == pytest.approx(0.9 * error.max(0) + 0.1 * error.sum(0) / 4, rel=1e-4)
    lab.collect(1)
    assert priority[3] == pytest.approx([priority[episodes].max()] * 3)
