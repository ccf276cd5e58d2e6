"""What takes whole runs to see: seeds, checkpoints and learning."""

from recurrent_rl.audit import envs
from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, only, smoke
from recurrent_rl.audit.tools import checkpoint, close, same_weights, scalars, spy


@audit("seed_everything", "Run.fit", "train")
def test_a_seed_fixes_the_run(script, train, monkeypatch):
    """Equal seeds give different runs, or different seeds share an env seed."""
    runs, seeds = [], []
    for seed in (1, 1, 2):
        monkeypatch.setattr(envs.Counter, "seeds", [])
        runs.append(checkpoint(train(env="Paid", seed=seed, eval_episodes=3)[0]))
        seeds.append(set(envs.Counter.seeds) - {0})  # 0 is the look at one env before training
    assert same_weights(runs[0], runs[1]) and not same_weights(runs[0], runs[2])
    assert len(seeds[0]) > 3 and not seeds[0] & seeds[2]


@audit("Agent", "Normaliser", "train")
def test_the_saved_weights_hold_the_whole_agent(script, train, monkeypatch):
    """A new agent with the saved weights differs from the one that was trained: are the normalisers in them?"""
    runners, flags = spy(monkeypatch, script.Runner, "__init__"), dict(env="Paid", env_kwargs={"offset": 100.0})
    folder, _ = train(**flags, learning_rate=0.01)
    trained, lab = runners[0][0][2], Lab(script, **flags)
    lab.agent.load_state_dict(checkpoint(folder)["agent"])
    close(lab.features(), trained.step(lab.runner.inputs, lab.runner.state)[0])


@smoke
@audit("Run.snapshot", "restore_agent", "load_agent", "Policy")
def test_a_checkpoint_gives_back_the_same_policy(script, train, monkeypatch):
    """A loaded checkpoint acts differently from the agent that was saved: are the normalisers in it?"""
    steps = spy(monkeypatch, script.Runner, "step")
    kwargs = {"offset": 100.0, "lengths": [30]}
    flags = dict(env="Paid", env_kwargs=kwargs, num_envs=1, eval_episodes=2, prev_reward=True, learning_rate=0.01)
    folder, summary = train(**flags)
    runners = list(dict.fromkeys(args[0] for args, _ in steps))  # of training, then of the greedy evaluation
    acted = [int(args[1]) for args, _ in steps if args[0] is runners[1]]
    paid = (result[0][0] for args, result in steps[:] if args[0] is runners[1])
    again = script.train(script.Args(evaluate=str(folder / "checkpoint.pt")))
    assert all(again[key] == summary[key] for key in summary if key != "args")
    policy, env, replayed = script.load_agent(folder / "checkpoint.pt"), envs.Paid(**kwargs), []
    for seed in (script.seed_everything(summary["args"]["seed"], 2, 0), None):
        (obs, _), reward = env.reset(seed=seed), None
        policy.reset()
        for _ in range(30):
            replayed.append(policy(obs, reward))
            obs, reward = env.step(replayed[-1])[0], next(paid)  # the env's own has noise from the global generator
        next(paid, None)  # the idle step's
    assert replayed == acted[:30] + acted[31:]


@audit("learn", "Agent", "ppo_loss", "dqn_loss", "evaluate")
def test_a_memory_task_is_learned(script, train):
    """The agent does not learn to name a cue shown three steps earlier, or still names it with its memory wiped."""
    flags = dict(
        env="Recall",
        num_envs=16,
        lstm_size=32,
        eval_episodes=200,
        gate_horizon=10,
        prev_action=False,
        ppo=dict(learning_rate=1.5e-3, num_steps=20, update_epochs=4, num_minibatches=2),
        dqn=dict(buffer_size=8000, learning_starts=500, train_frequency=64, batch_size=16, iteration_steps=1000),
    )
    flags["dqn"] |= dict(learning_rate=4e-3, tau=0.2, n_step=1, reward_scale=1.0, explore_len=1, end_e=0.3)
    _, summary = train(**flags, total_timesteps=10_000)
    if summary["eval_return_mean"] <= 0.9:  # a sound fork may be slower or unlucky, while a broken one stays at chance
        _, summary = train(**flags, total_timesteps=40_000, seed=2)
    assert summary["eval_return_mean"] > 0.9
    assert summary["eval_return_no_memory"] < 0.5


@only("ppo")
@audit("ppo_loss", "CategoricalActor.score")
def test_entropy_falls_on_a_bandit(script, train):
    """With no entropy bonus, the policy does not settle on a bandit's best arm."""
    flags = dict(env="Bandit", env_kwargs={"lengths": [1]}, num_envs=8, total_timesteps=1200, eval_episodes=8)
    folder, summary = train(**flags, ent_coef=0.0, learning_rate=0.01, anneal_lr=False)
    assert list(scalars(folder)["losses/entropy"].values())[-1] < 0.1
    assert summary["eval_return_mean"] == 1
