"""torchrun, with real processes on loopback. The Ranked env gives each rank very different episodes."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from helpers import ENVIRON, one_script, saved_step, wait_for
from pretend_cuda import LONE_WORKER

import dqn_lstm_episodic as dqn
import ppo_lstm
from recurrent_rl.audit.lab import ROOT, SCRIPTS, checkpoint, load, same_weights, scalars, tiny

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def torchrun(port, *options, program="torchrun_worker.py"):
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *options]
    with subprocess.Popen([sys.executable, *launcher, ROOT / "tests" / program], env=ENVIRON | LOOPBACK) as process:
        try:
            yield process
        finally:
            process.terminate()


def plan(*runs):
    Path("runs.json").write_text(json.dumps([(script.__name__, flags) for script, flags in runs]))


def assert_ranks_agree(folder, number=0):
    first, second, saved = torch.load(f"{number}-rank0.pt"), torch.load(f"{number}-rank1.pt"), checkpoint(folder)
    assert same_weights(first, second) and same_weights(first, saved)
    assert first["global_step"] == second["global_step"] == saved["agent"]["encoder.normaliser.count"]


def test_two_processes_give_the_gradient_of_one_on_the_same_data():
    with torchrun(free_port(), "--nproc-per-node=2", program="torchrun_gradients.py") as job:
        assert job.wait(180) == 0
    gradients = torch.load("gradients.pt")
    assert len(gradients) == 4
    for alone, together in gradients.values():
        assert alone.norm() > 0.1
        torch.testing.assert_close(together, alone, atol=1e-5, rtol=1e-3)


def test_two_machines_train_one_policy_in_each_of_several_calls():
    ppo = dict(num_minibatches=8, target_kl=1e-4, update_epochs=4)  # more minibatches than rank 0 has sequences
    flags, port = dict(env="Ranked", total_timesteps=300, eval_episodes=1, eval_interval=100, ppo=ppo), free_port()
    scripts = [load(ROOT / f"{name}.py") for name in SCRIPTS]
    resumed = dict(resume=f"{dqn.__name__}/checkpoint.pt", run_dir="resumed", total_timesteps=500, learning_starts=250)
    plan(*[(script, tiny(script, run_dir=script.__name__, **flags)) for script in scripts], (dqn, resumed))
    with ExitStack() as stack:
        nodes = [stack.enter_context(torchrun(port, "--nnodes=2", f"--node-rank={i}")) for i in (0, 1)]
        assert [node.wait(180) for node in nodes] == [0, 0]
    for number, folder in enumerate([*SCRIPTS, "resumed"]):
        assert_ranks_agree(folder, number)
        mean = checkpoint(folder)["agent"]["encoder.normaliser.mean"][2]
        assert mean.item() == pytest.approx(10 * 3 / 8, abs=0.6)  # 0 and 10, as 5:3
        assert len(list(Path(folder).glob("events.*"))) == 1
        assert min(scalars(folder)["charts/episodic_length"].values()) < 3
    assert "losses/td_loss" in scalars("resumed")  # too short for a new warm-up, so both replays came back


def test_torchrun_restarts_from_the_checkpoint_when_a_worker_is_killed():
    plan((ppo_lstm, tiny(ppo_lstm, env="Ranked", total_timesteps=1000, checkpoint_interval=40)))
    with torchrun(free_port(), "--nproc-per-node=2", "--max-restarts=1") as job:
        wait_for(lambda: list(Path().rglob("checkpoint.pt")), job)
        os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
        assert job.wait(180) == 0
    (path,) = Path().rglob("checkpoint.pt")
    assert saved_step(path.parent) >= 1000 and checkpoint(path.parent)["args"]["resume"] == str(path)
    assert_ranks_agree(path.parent)


def test_two_machines_restart_together_when_one_loses_its_worker():
    plan((dqn, tiny(dqn, env="Ranked", total_timesteps=1500, checkpoint_interval=40, run_dir="run")))
    port = free_port()
    options = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    with ExitStack() as stack:
        nodes = [stack.enter_context(torchrun(port, *options, "--local-addr=127.0.0.1")) for _ in "ab"]
        wait_for(lambda: saved_step("run") > 0, nodes[0])
        os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
        assert [node.wait(180) for node in nodes] == [0, 0]
    assert_ranks_agree("run")
    assert checkpoint("run")["args"]["resume"] and saved_step("run") >= 1500


@one_script
@pytest.mark.parametrize("other", ["flags", "code", "format"])
def test_a_restart_before_the_first_save_takes_up_no_other_run(script, monkeypatch, other):
    flags = tiny(script)
    with monkeypatch.context() as earlier:
        earlier.setattr(script, "CODE_HASH", "0" * 12 if other == "code" else script.CODE_HASH)
        earlier.setattr(script, "CHECKPOINT_FORMAT", 3 if other == "format" else script.CHECKPOINT_FORMAT)
        older = script.train(script.Args(**flags | ({"gamma": 0.5} if other == "flags" else {})))
    for name, value in (LONE_WORKER | LOOPBACK | {"TORCHELASTIC_RESTART_COUNT": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(script.dist, "rendezvous", lambda url: iter([(script.dist.HashStore(), 0, 1)]))
    summary = script.train(script.Args(**flags))
    assert summary["run_id"] != older["run_id"] and not summary["lineage"]
