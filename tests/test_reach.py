"""recurrent-rl-reach: its cut memory against a plain replay, and its answer on tasks where that is known."""

import importlib
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import ppo_lstm
from recurrent_rl import reach
from recurrent_rl.audit.lab import ROOT, SCRIPTS, load, spy, tiny
from recurrent_rl.windows import ShortMemory

PPO, MASKED, WHOLESEQ, DQN = SCRIPTS
CUE = "examples.cue:Cue-v0"

# A fork with no memory of its own, which still answers every cue: it names the cue, then repeats its last action.
RELAY = """
def act(agent, inputs, state, explore=False):
    is_cue = inputs.vector[:, 3:4] > 0
    return torch.where(is_cue, inputs.vector[:, :3], inputs.previous[:, 1:]).argmax(-1, keepdim=True), state
"""


@pytest.fixture
def run(monkeypatch, capsys):
    """The command's table, as the figures for each length, and its answer."""

    def command(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["reach", *words])
        reach.main()
        lines = capsys.readouterr().out.splitlines()
        rows = [line.strip("|").split("|") for line in lines if line.startswith("|")][2:]
        return {row[0].strip(): [float(x.strip() or "nan") for x in row[1:]] for row in rows}, lines[-1]

    return command


def train(script, *args, **flags):
    return script.train(script.Args(**tiny(script, *args, run_dir="run", **flags)))


def replay(script, agent, steps, real_actions):
    """The action and the state after one env's inputs, taken one at a time from a blank state."""
    state, previous, spaces = agent.initial_state(1), torch.zeros_like(steps[0].previous), agent.spaces
    for inputs, after in zip(steps, [*steps[1:], steps[-1]], strict=True):
        action, state = script.act(agent, inputs._replace(previous=previous), state)
        previous = after.previous.clone()
        if not real_actions:
            columns = 1 + spaces.action.sizes.sum()  # the reward follows them
            previous[:, :columns] = torch.tensor(spaces.previous(spaces.env_action(action), np.zeros(1))[:, :columns])
    return action[0], state[0]


@pytest.mark.parametrize("real_actions", [False, True], ids=["own actions", "real actions"])
@pytest.mark.parametrize(
    ("name", "env", "kwargs", "flags"),
    [
        (PPO, "Paid", {"actions": "uneven_box", "lengths": [7, 1, 2]}, dict(prev_reward=True, lstm_layers=2)),
        (MASKED, "Masked", {"actions": "multi", "lengths": [2, 6]}, {}),
        (WHOLESEQ, "Picture", {}, {}),
        (DQN, "Masked", {"lengths": [6, 3], "ending": "truncated"}, {}),
    ],
)
def test_cut_memory_is_a_replay_of_the_last_inputs(name, env, kwargs, flags, real_actions):
    script = importlib.import_module(name)
    args = script.Args(**tiny(script, env, kwargs, **flags))
    agent = script.Agent(script.read_spaces(args), args).eval()
    for parameter in agent.actor.parameters():  # so that actions vary
        parameter.detach().normal_(0, 0.5)
    memory, episodes = ShortMemory(script.act, 3, real_actions), [[], [], []]
    with script.open_envs(args, 0, [0, 1, 2]) as envs:  # so that the envs' episodes are out of step
        runner = script.Runner(envs, agent, 0)
        for _ in range(16):
            action, clock = memory(agent, runner.inputs, runner.state)
            for i, steps in enumerate(episodes):
                steps.append(tree_map_only(torch.Tensor, lambda x, i=i: x[i : i + 1], runner.inputs))
                expected = replay(script, agent, steps[-3:], real_actions)
                torch.testing.assert_close((action[i], memory.states[-1, i]), expected, atol=1e-4, rtol=1e-4)
                if not runner.valid[i]:
                    steps.clear()
            runner.step(action, clock)
    assert memory.has_cut


def test_a_picture_is_convolved_once_whatever_the_length(run, monkeypatch):
    train(ppo_lstm, "Picture", total_timesteps=20, eval_episodes=3)
    calls = spy(monkeypatch, ppo_lstm.ImageEncoder, "forward")
    run("run", "--lengths", "4")
    assert {len(args[1]) for args, _ in calls} == {3, 4}  # the envs, and the fingerprint's made-up ones


def test_the_ends_of_the_table_are_the_runs_own_scores_and_the_run_is_left_alone(script, run):
    summary = train(script, "Paid", eval_episodes=6)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    rows, _ = run("run", "--lengths", "8")
    assert rows["1"][0] == pytest.approx(summary["eval_return_no_memory"], rel=1e-3)
    assert rows["8"][0] == rows["8"][3] == rows["all"][0] == pytest.approx(summary["eval_return_mean"], rel=1e-3)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
    assert sorted(path.name for path in Path().iterdir()) == ["reach.png", "run"]
    assert Path("reach.png").read_bytes().startswith(b"\x89PNG")


def test_a_trained_agent_needs_one_more_observation_than_its_cue_is_old(run):
    flags = dict(total_timesteps=20_000, num_envs=16, num_steps=32, lstm_size=32, learning_rate=0.01, gamma=0.9)
    assert train(ppo_lstm, CUE, {"distance": 4}, eval_episodes=100, **flags)["eval_return_mean"] > 0.95
    rows, answer = run("run")
    assert list(rows) == ["1", "2", "4", "8", "all"]
    assert max(rows[length][0] for length in "124") < 0.55 and rows["8"][:3] == rows["all"][:3]
    assert "its last 5 to 8 observations" in answer
    assert "its last 5 observations" in run("run/checkpoint.pt", "--lengths", "4", "5", "6")[1]


def test_a_cue_that_is_carried_by_actions_counts_as_memory(run):
    Path("relay.py").write_text((ROOT / "ppo_lstm.py").read_text().partition("if __name__ ==")[0] + RELAY)
    fork = load(Path("relay.py").resolve())
    train(fork, CUE, {"distance": 20}, total_timesteps=1, lstm_layers=0, num_envs=30, eval_episodes=60)
    with pytest.raises(SystemExit, match=f"--script run/script-{fork.CODE_HASH}"):
        run("run")
    rows, answer = run("run", "--script", "relay.py", "--lengths", "2", "20", "21")
    assert rows["20"][0] < 0.55 and rows["21"][0] == rows["2"][3] == 1
    assert "its last 21 observations" in answer and "only 2 if told its real actions" in answer
    assert "more than its last 7 " in run("run", "--script", "relay.py", "--lengths", "7")[1]


def test_an_agent_without_memory_is_told_so(run):
    train(ppo_lstm, "Paid", lstm_layers=0, prev_action=False, eval_episodes=4)
    rows, answer = run("run")
    assert rows["1"] == rows["2"] == rows["all"] and len(rows["1"]) == len(rows) == 3
    assert answer.startswith("No gain from memory shows")


def test_a_gain_within_the_noise_is_no_gain():
    whole = np.array([3.0, -2, 4, -1])
    assert reach.answer(reach.Scores(whole, {1: 0 * whole, 2: whole}, {})).startswith("No gain")
    assert "its last 2 observations" in reach.answer(reach.Scores(whole + 9, {1: 0 * whole, 2: whole + 9}, {}))


def test_a_strangers_checkpoint_imports_only_what_the_command_names(run, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("reach_wrapper.py").write_text("def same(env):\n    return env\n")
    train(ppo_lstm, "Counter", {"ending": "both"}, env_wrapper=["reach_wrapper:same"], total_timesteps=20)
    del sys.modules["reach_wrapper"]
    monkeypatch.setenv("HOME", str(Path("another user").resolve()))
    with pytest.raises(SystemExit, match="names code") as refusal:
        run("run")
    assert "reach_wrapper" not in sys.modules
    flags = shlex.split(str(refusal.value).partition("add: ")[2])
    assert {"--env-id", "--env-wrapper", "--env-kwargs"} <= set(flags)
    assert run("run", *flags)[0]["all"][0] == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere", "no checkpoint or run folder"),
        ("run --lengths 0", "--lengths must be 1 or more"),
        ("run --eval-episodes 1", "--eval-episodes 2 or more"),
        ("run --run-dir elsewhere", "records nothing"),
        ("run --env-id CartPole-v1", "cannot start on CartPole-v1"),
        ("run --plot run/checkpoint.pt", "cannot write"),
    ],
)
def test_bad_input_is_named(words, message, run):
    train(ppo_lstm, total_timesteps=20, eval_episodes=2)
    with pytest.raises(SystemExit, match=message):
        run(*words.split())
    ppo_lstm.load_agent("run/checkpoint.pt")
