"""torchrun, with real processes on loopback. The Ranked env gives each rank very different episodes."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from helpers import ENVIRON, command, python, saved_step, wait_for

import ppo_lstm
from recurrent_rl.audit.lab import ROOT, checkpoint, only, same_weights, scalars, tiny


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def torchrun(script, flags, port, *options):
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *options]
    words = [sys.executable, *launcher, str(ROOT / "tests" / "rank_probe.py"), *command(script, **flags)]
    loopback = socket.if_indextoname(1)
    with subprocess.Popen(words, env=ENVIRON | {"GLOO_SOCKET_IFNAME": loopback}) as process:
        try:
            yield process
        finally:
            process.terminate()


def assert_ranks_agree():
    first, second, saved = torch.load("rank0.pt"), torch.load("rank1.pt"), checkpoint("run")
    assert same_weights(first, second) and same_weights(first, saved)
    assert first["global_step"] == second["global_step"] == saved["agent"]["encoder.normaliser.count"]


def test_two_processes_give_the_gradient_of_one_on_the_same_data():
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    probe, env = str(ROOT / "tests" / "gradient_probe.py"), {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    result = python(*launcher, "--nproc-per-node=2", probe, env=env)
    assert result.returncode == 0, result.stderr
    gradients = torch.load("gradients.pt")
    assert len(gradients) == 4
    for alone, together in gradients.values():
        assert alone.norm() > 0.1
        torch.testing.assert_close(together, alone, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("folder", [{"run_dir": "run"}, {}])
def test_torchrun_restarts_from_the_checkpoint(folder):
    flags = tiny(ppo_lstm, env="Ranked", total_timesteps=600, checkpoint_interval=40, **folder)
    with torchrun(ppo_lstm, flags, free_port(), "--nproc-per-node=2", "--max-restarts=1") as job:
        wait_for(lambda: any(saved_step(path.parent) for path in Path().rglob("checkpoint.pt")), job)
        os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
        assert job.wait(180) == 0
    (path,) = Path().rglob("checkpoint.pt")
    assert saved_step(path.parent) >= 600 and checkpoint(path.parent)["args"]["resume"] == str(path)


def test_two_machines_restart_together_when_one_loses_its_worker():
    flags, port = tiny(ppo_lstm, env="Ranked", total_timesteps=2000, checkpoint_interval=40, run_dir="run"), free_port()
    options = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    with ExitStack() as stack:
        nodes = [stack.enter_context(torchrun(ppo_lstm, flags, port, *options, "--local-addr=127.0.0.1")) for _ in "ab"]
        wait_for(lambda: saved_step("run") > 0, nodes[0])
        os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
        assert [node.wait(150) for node in nodes] == [0, 0]
    assert_ranks_agree()
    assert checkpoint("run")["args"]["resume"] and saved_step("run") >= 2000


def test_two_nodes_train_one_policy(script):
    ppo = dict(num_minibatches=8, target_kl=1e-4, update_epochs=4)  # more minibatches than rank 0 has sequences
    flags, port = tiny(script, env="Ranked", total_timesteps=300, run_dir="run", eval_episodes=1, ppo=ppo), free_port()
    with ExitStack() as stack:
        nodes = [stack.enter_context(torchrun(script, flags, port, "--nnodes=2", f"--node-rank={i}")) for i in (0, 1)]
        assert [node.wait(180) for node in nodes] == [0, 0]
    assert_ranks_agree()
    assert checkpoint("run")["agent"]["encoder.normaliser.mean"][2] == pytest.approx(3.75, abs=0.4)  # 0 and 10, as 5:3
    assert len(list(Path("run").glob("events.*"))) == 1 and min(scalars("run")["charts/episodic_length"].values()) < 3


@only("sample")
def test_a_killed_worker_ends_the_job_and_it_resumes(script):
    flags = tiny(script, env="Ranked", total_timesteps=10**6, run_dir="run", checkpoint_interval=100)
    with torchrun(script, flags, free_port(), "--nproc-per-node=2") as job:
        wait_for(lambda: saved_step("run") > 200, job)
        os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
        assert job.wait(90) != 0
    flags = dict(resume="run/checkpoint.pt", total_timesteps=saved_step("run") + 100, cuda=False)
    with torchrun(script, flags, free_port(), "--nproc-per-node=2") as job:
        assert job.wait(180) == 0
    assert_ranks_agree()
    assert saved_step("run") >= flags["total_timesteps"]
