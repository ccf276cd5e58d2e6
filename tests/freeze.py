"""Freezes small runs of a release, with the actions that their agents take. Later code is held to them.

    mkdir ../release && git archive ac6e730 | tar -x -C ../release
    python tests/freeze.py ../release

This fills in whichever cases tests/fixtures/format3 and tests/fixtures/short lack, with the release's own scripts and
envs. Each episodes.pt holds three episodes of {"given": a Policy's arguments, "action": the greedy action}.
"""

import copy
import importlib
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

FIXTURES = Path(__file__).parent.resolve() / "fixtures"
PPO, MASKED, WHOLESEQ, DQN = "ppo_lstm", "ppo_lstm_masked", "ppo_lstm_wholeseq", "dqn_lstm_episodic"


def on(name, **kwargs):
    """An env of the release's tests/envs.py, far from 0 so that the normaliser matters, and with rewards that vary."""
    return dict(env_id=f"envs:{name}-v0", env_kwargs=dict(offset=100.0, lengths=[10], rewards=[1, -2, 0.5]) | kwargs)


def keyed(name):
    return dict(env_id=f"fixtures.key_envs:{name}-v0", env_kwargs={})


PLAIN, BOX, MASK = on("Counter"), on("Counter", actions="box"), on("Masked", how="info")
NETWORK_OFF = dict(layer_norm=False, encoder_blocks=0, norm_obs=False, prev_action=False)
FULL = {
    PPO: (PPO, PLAIN | dict(eval_interval=48)),
    MASKED: (MASKED, on("Masked", how="info", actions="multi_start")),
    WHOLESEQ: (WHOLESEQ, PLAIN),
    DQN: (DQN, MASK | dict(eval_interval=48)),
    "image": (WHOLESEQ, on("AnySpace", observations="grey", actions="free") | dict(learning_rate=1e-5)),
    "nested": (WHOLESEQ, keyed("Nested")),
    "box": (PPO, on("Counter", actions="uneven_box")),
    "correlated": (PPO, BOX | dict(noise_correlation=0.9)),
    "frames": (PPO, BOX | dict(frame_stack=2)),
    "prev_reward": (PPO, on("Paid", actions="multi_start") | dict(prev_reward=True, lstm_layers=2)),
    "no_lstm": (PPO, BOX | dict(lstm_layers=0)),
    "network_off": (PPO, on("Counter", actions="box", offset=1.0) | NETWORK_OFF | dict(norm_memory=False)),
    "whiten": (PPO, BOX | dict(whiten=True)),
    "keep_outputs": (PPO, BOX | dict(keep_outputs=True)),
    "no_centre_rewards": (PPO, BOX | dict(centre_rewards=False)),
    "no_guard_inputs": (PPO, BOX | dict(guard_inputs=False)),
    "no_steady_aux": (PPO, BOX | dict(steady_aux=False)),
    "reward_clip": (PPO, BOX | dict(reward_clip=0.5)),
    "no_exact_noise": (PPO, BOX | dict(exact_noise=False, noise_correlation=0.9)),
    "numpy_keys": (PPO, keyed("NumpyKeys")),
    "enum_keys": (PPO, keyed("EnumKeys")),
    "dqn_wrapped": (DQN, on("Masked", how="info", actions="multi_start") | dict(buffer_size=75)),
    "dqn_grid": (DQN, on("AnySpace", observations="grid") | dict(total_timesteps=48)),
    "dqn_whole_episodes": (DQN, keyed("Nested") | dict(episodic_update_len=None)),
    "dqn_reward_scale": (DQN, PLAIN | dict(reward_scale=0.25)),
    "dqn_no_centre_rewards": (DQN, PLAIN | dict(centre_rewards=False)),
    "dqn_keep_outputs_no_guard": (DQN, PLAIN | dict(keep_outputs=True, guard_inputs=False)),
    "dqn_network_off": (DQN, on("Counter", offset=1.0) | NETWORK_OFF),
}
SHORT = {
    PPO: (PPO, on("Counter", actions="start")),
    MASKED: (MASKED, MASK),
    WHOLESEQ: (WHOLESEQ, BOX),
    DQN: (DQN, PLAIN),
    "box_prev_reward": (PPO, on("Paid", actions="bounded_box") | dict(prev_reward=True)),
    "discrete_obs": (PPO, on("AnySpace", observations="start")),
    "dict_obs": (PPO, keyed("Nested")),
    "dqn_prev_reward": (DQN, on("Paid") | dict(prev_reward=True)),
    "interrupted": (PPO, dict(env_id="CartPoleNoVel-v1")),
}


class Recorder(gym.Wrapper):
    """Notes what an agent is given and what it does."""

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self.steps, self.given = [], copy.deepcopy({"obs": obs, "reward": None, **info})
        return obs, info

    def step(self, action):
        self.steps.append({"given": self.given, "action": copy.copy(action)})
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.given, self.ended = copy.deepcopy({"obs": obs, "reward": reward, **info}), terminated or truncated
        return obs, reward, terminated, truncated, info


def play_full(script, agent, args, seed, memory):
    policy, env = script.Policy(agent), Recorder(script.make_agent_env(args))
    env.reset(seed=seed)
    while not (env.steps and env.ended):
        policy.state = policy.state * memory
        env.step(policy(**env.given))
    return env.steps


def play_short(script, agent, args, seed, memory):
    """As the script's own `evaluate` does, with the recorder beneath any flattening."""
    env = script.make_env(args.env_id, **args.env_kwargs)
    if isinstance(env, gym.wrappers.FlattenObservation):
        env.env = recorder = Recorder(env.env)
    else:
        env = recorder = Recorder(env)
    torch.manual_seed(seed)
    runner = script.Runner(gym.vector.SyncVectorEnv([lambda: env]), agent, args)
    while not runner.envs.return_queue:
        features, state = agent.step(runner.inputs, runner.state * memory)
        masks = runner.inputs[2:]
        action = (
            agent.policy(features, *masks).mode if hasattr(agent, "policy") else agent.advantage(features).argmax(-1)
        )
        runner.step(action, state)
    return recorder.steps


def storable(x):
    if isinstance(x, dict):
        return {str(key): storable(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return type(x)(map(storable, x))
    return torch.tensor(x) if isinstance(x, np.ndarray | np.generic) else x


def train(script, args, interrupt):
    """Trains from large weights, so that every input shows in the actions. Returns the live agent."""
    build, learn, agents = script.Agent.__init__, script.learn, []

    def build_stirred(agent, *others):
        build(agent, *others)
        agents.append(agent)
        for parameter in agent.parameters():
            if parameter.ndim == 2 and parameter.shape[1] < 17 * args.lstm_size:
                parameter.data.normal_(0, 0.6 * (6 / args.lstm_size) ** 0.5)
        if hasattr(args, "buffer_size"):  # DQN does not normalise the LSTM's output, which the encoder's would drown
            getattr(agent, "actor", agent).advantage[0].weight.data[:, args.lstm_size :] *= 8

    def learn_once(*others):
        yield next(learn(*others))
        raise KeyboardInterrupt

    patches = mock.patch.object(script.Agent, "__init__", build_stirred)
    with patches, mock.patch.object(script, "learn", learn_once if interrupt else learn), suppress(KeyboardInterrupt):
        script.train(args)
    return agents[0].eval()


@torch.no_grad()
def telling_episodes(play, script, agent, args):
    """Three episodes, or None unless their actions vary, and depend on the memory and on the normaliser."""

    def episodes(agent, memory=1):
        return [play(script, agent, args, seed, memory) for seed in range(3)]

    def actions(played):
        return np.array([step["action"] for episode in played for step in episode], float)

    played, spoilt, unnormalised = episodes(agent), [], copy.deepcopy(agent)
    if getattr(args, "lstm_layers", 1):
        spoilt.append(actions(episodes(agent, memory=0)))
    mean = getattr(unnormalised, "encoder", unnormalised).normaliser.mean.zero_()
    if mean.numel() and getattr(args, "norm_obs", True):
        spoilt.append(actions(episodes(unnormalised)))
    taken = actions(played)
    for other in [np.roll(taken, 1, 0), *spoilt]:
        n = min(len(taken), len(other))
        if (np.abs(taken[:n] - other[:n]).reshape(n, -1).max(1) > 0.02).sum() < 3:
            return None
    return played


def freeze(folder, script, flags, play):
    from recurrent_rl.audit.lab import tiny  # the release's

    interrupt = folder.name == "interrupted"
    flags = flags if interrupt else tiny(script, lstm_size=6, eval_episodes=2) | flags
    for seed in range(1, 50):
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            args = script.Args(**flags, seed=seed, run_dir="run")
            if episodes := telling_episodes(play, script, train(script, args, interrupt), args):
                torch.save(storable(episodes), "run/episodes.pt")
                (events,) = Path("run").glob("events.*")
                events.rename("run/events.out.tfevents.0.fixture")  # it was named after the host
                shutil.copytree("run", folder, ignore=shutil.ignore_patterns("*.lock"))
                return
    sys.exit(f"no seed gives telling actions for {folder.name}")


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    sys.path[:0] = [str(release), str(release / "tests")]
    for kind, package, cases, play in [("format3", "", FULL, play_full), ("short", "short.", SHORT, play_short)]:
        for case, (name, flags) in cases.items():
            script = importlib.import_module(package + name)
            assert Path(script.__file__).is_relative_to(release)
            if not (FIXTURES / kind / case).exists():
                freeze(FIXTURES / kind / case, script, flags, play)
