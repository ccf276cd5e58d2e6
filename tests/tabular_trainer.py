"""Q-learning on a table of histories, with a fault on request: a stand-in trainer for the probe that takes a second."""

import argparse
from collections import defaultdict

import gymnasium as gym
import numpy as np


def train(env_id, steps, fault=None, gamma=0.99, seed=0, epsilon=0.2):
    env, rng = gym.make(env_id), np.random.default_rng(seed)
    q = defaultdict(lambda: [0.0] * env.action_space.n)
    visits = defaultdict(int)
    window = {"memory": 1, "long-memory": 16}.get(fault, 100)
    obs, info = env.reset(seed=seed)
    state = (obs.tobytes(),)
    for _ in range(steps):
        legal = np.flatnonzero(info["action_mask"]).tolist()
        if rng.random() < epsilon:
            action = rng.choice(len(q[state]) if fault == "masks" else legal)
        else:
            action = max(legal, key=q[state].__getitem__)
        obs, reward, terminated, truncated, info = env.step(action)
        next_state = (*state, obs.tobytes())[-window:]
        later = max(q[next_state])
        ended = terminated or truncated
        if ended:
            leaked = (state[-1],) if fault == "leak" and len(state) > 1 else ()
            obs, info = env.reset()
            next_state = (*leaked, obs.tobytes())
        if (fault == "reset-value" and truncated) or (fault == "endless" and terminated):
            later = max(q[next_state])
        elif (fault == "time-limit" and truncated) or (fault != "termination" and terminated):
            later = 0
        reward = {"control": -reward, "rare-reward": min(reward, 1)}.get(fault, reward)
        target = reward + (0 if fault == "late-reward" else gamma * later)
        visits[state, action] += 1
        q[state][action] += (target - q[state][action]) / visits[state, action] ** 0.7
        state = next_state


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("env")
    parser.add_argument("steps", type=int)
    parser.add_argument("--fault")
    args = parser.parse_args()
    train(args.env, args.steps, args.fault)
