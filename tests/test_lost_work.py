"""No second process, signal, full disk or damaged file costs a good checkpoint, or passes as one."""

import json
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ENVIRON, command, python, saved_step, wait_for

from recurrent_rl.audit.lab import checkpoint, only, scalars, tiny


@contextmanager
def running(script, **flags):
    flags = tiny(script, total_timesteps=10**6, run_dir="run", **flags)
    without_nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(
        [sys.executable, *command(script, **flags)], env=ENVIRON, preexec_fn=without_nohup, **pipes
    ) as process:
        try:
            wait_for(lambda: Path("run/checkpoint.pt").exists() and "charts/SPS" in scalars("run"), process)
            yield process
        finally:
            process.kill()


@only("sample")
def test_a_second_writer_is_refused_until_the_first_is_killed(script):
    with running(script, checkpoint_interval=1, vector_mode="async") as first:
        for flags in ({"resume": "run/checkpoint.pt"}, tiny(script, run_dir="run")):
            with pytest.raises(script.RunError, match="in use by another process"):
                script.train(script.Args(**flags))
        first.kill()
        first.wait()
        assert (step := saved_step("run")) > 0
        assert script.train(script.Args(resume="run/checkpoint.pt", total_timesteps=step + 9))["global_step"] > step


@only("sample")
def test_a_closed_terminal_saves_the_last_iteration(script):
    with running(script, checkpoint_interval=0) as process:
        logged = max(scalars("run")["charts/SPS"])
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 128 + signal.SIGHUP
    assert saved_step("run") >= logged > 0


def test_a_signal_that_a_bare_except_swallows_still_ends_the_run(script, train, monkeypatch):
    step, calls = script.Runner.step, []

    def swallow(*args):
        calls.append(None)
        if len(calls) == 2:
            with suppress(BaseException):
                signal.raise_signal(signal.SIGTERM)
        return step(*args)

    monkeypatch.setattr(script.Runner, "step", swallow)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train()
    assert 0 < saved_step("run0") < 40


@pytest.mark.parametrize(
    ("name", "file"), [("ppo_lstm", "checkpoint"), ("dqn_lstm_episodic", "checkpoint"), ("dqn_lstm_episodic", "replay")]
)
def test_a_signal_during_the_last_save_lets_it_finish(name, file):
    script = __import__(name)
    Path("program.py").write_text(f"""
import os, signal, {name} as script
fsync = os.fsync
def interrupted(descriptor):
    if os.path.exists("run/checkpoint.pt") and os.path.exists("run/{file}.pt.partial"):
        os.kill(os.getpid(), signal.SIGTERM)
    fsync(descriptor)
os.fsync = interrupted
script.main()
""")
    result = python("program.py", *command(script, **tiny(script, run_dir="run"))[1:])
    assert (
        result.returncode == 128 + signal.SIGTERM
        and saved_step("run") >= 120
        and not list(Path("run").glob("*.partial"))
    )
    assert "dqn" not in name or torch.load("run/replay.pt")["time"] >= 40


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's writer
def test_a_full_disk_is_a_warning_and_a_later_save_succeeds(script, train, monkeypatch, capsys):
    end_iteration, limits, steps = script.Run.end_iteration, resource.getrlimit(resource.RLIMIT_FSIZE), []

    def end_with_a_full_disk(run, *args):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200 if len(steps) in (1, 2) else limits[0], limits[1]))
            end_iteration(run, *args)
            with suppress(OSError):
                run.writer.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        steps.append(saved_step(run.dir))
        assert not list(run.dir.glob("*.partial"))

    monkeypatch.setattr(script.Run, "end_iteration", end_with_a_full_disk)
    folder, summary = train(checkpoint_interval=1, total_timesteps=150)
    assert 0 < steps[0] == steps[1] == steps[2] < steps[3] and saved_step(folder) == summary["global_step"]
    assert capsys.readouterr().out.count("warning: cannot save") == 2
    assert summary["global_step"] in scalars(folder)["charts/SPS"]


def test_damage_in_the_middle_of_a_file_is_refused(script, train):
    folder, _ = train()
    for path in sorted(folder.glob("*.pt"), reverse=True):
        contents, saved = bytearray(path.read_bytes()), torch.load(path)
        tensor = saved["arrays"]["state"] if "arrays" in saved else saved["agent"]["encoder.mix.weight"]
        contents[contents.index(tensor.numpy().tobytes()) + 9] ^= 1
        path.write_bytes(contents)
        with pytest.raises(script.RunError, match=f"{path.name}.*damaged"):
            script.train(script.Args(resume=str(folder / "checkpoint.pt")))


@pytest.mark.parametrize("change", [{"env_kwargs": {"offset": 1}}, {"env_wrapper": ["envs:add_one"]}])
def test_another_env_cannot_resume_in_place(script, train, change):
    path = str(train()[0] / "checkpoint.pt")
    with pytest.raises(script.RunError, match="needs a new --run-dir"):
        script.train(script.Args(resume=path, **change))
    assert script.train(script.Args(resume=path, run_dir="new", total_timesteps=150, **change))["global_step"] >= 150


def test_a_crash_at_step_zero_leaves_the_folder_free(script):
    with pytest.raises(ZeroDivisionError):
        script.train(script.Args(**tiny(script, env_kwargs={"fault": "raise", "at": 2}, run_dir="run")))
    assert checkpoint("run")["global_step"] == 0
    assert script.train(script.Args(**tiny(script, run_dir="run")))["global_step"] >= 120


@only("sample")
def test_a_buffer_beyond_ulimit_is_refused_with_its_flags(script):
    size = {"buffer_size": 10**7} if hasattr(script, "Replay") else {"num_steps": 10**5}
    Path("program.py").write_text(f"""
import re, resource, {script.__name__} as script
used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (used + 10**9,) * 2)
script.main()
""")
    result = python("program.py", *command(script, **tiny(script, total_timesteps=10**8, **size))[1:])
    assert (
        result.returncode == 1
        and "GB of memory" in result.stderr
        and next(iter(size)).replace("_", "-") in result.stderr
    )


def test_a_containers_limit_counts(script, monkeypatch):
    read_text = Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda path: "1000000000" if path.name == "memory.max" else read_text(path))
    script.check_memory(10**8, "--flag")
    with pytest.raises(script.RunError, match="lower --flag"):
        script.check_memory(10**9, "--flag")


def test_broken_weights_never_reach_the_checkpoint(script, train, monkeypatch):
    end_iteration = script.Run.end_iteration

    def after_a_bad_step(run, runner, metrics):
        if run.global_step > 50:
            run.agent.aux.weight.data[0, 0] = float("nan")
        end_iteration(run, runner, metrics)

    monkeypatch.setattr(script.Run, "end_iteration", after_a_bad_step)
    with pytest.raises(script.RunError, match="NaN or infinity in the weights"):
        train()
    saved = checkpoint("run0")
    assert saved["global_step"] > 50 and saved["agent"]["aux.weight"].isfinite().all()


def test_a_resume_with_nothing_to_train_leaves_the_files_alone(script, train):
    def files():
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}

    folder, first = train(eval_episodes=2, eval_interval=60)
    args, before = script.Args(resume=str(folder / "checkpoint.pt"), learning_rate=1e-5), files()
    assert script.train(args)["eval_returns"] == first["eval_returns"] and files() == before
    (folder / "summary.json").unlink()  # as if the run had been killed in its evaluation
    script.train(args)
    assert json.loads(files()["summary.json"]) == first and files()["checkpoint.pt"] == before["checkpoint.pt"]


@pytest.mark.parametrize("rewards", [np.full(2000, 2.0), {0: 2.0}], ids=["array", "integer keys"])
def test_an_argument_that_cannot_be_saved_is_asked_for_by_name(script, train, rewards):
    path = str(train(env_kwargs={"rewards": rewards})[0] / "checkpoint.pt")
    for flags in ({"evaluate": path}, {"resume": path, "total_timesteps": 150}):
        with pytest.raises(script.RunError, match="'rewards': give it again"):
            script.train(script.Args(**flags))
        summary = script.train(script.Args(**flags, env_kwargs={"rewards": rewards}, eval_episodes=1))
        assert summary["eval_returns"] == [10]


def test_a_network_beyond_the_memory_is_refused_before_it_is_built(script, train, monkeypatch):
    monkeypatch.setattr(script, "Agent", None)
    with pytest.raises(script.RunError, match=r"GB of memory.*--lstm-size"):
        train(lstm_size=400_000)


@only("dqn")
def test_whole_episodes_beyond_the_memory_are_refused_after_a_save(script, train, monkeypatch):
    read_text = Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda path: "405000000" if path.name == "memory.max" else read_text(path))
    with pytest.raises(script.RunError, match=r"GB of memory.*--episodic-update-len"):
        train(env_kwargs={"lengths": [-1]}, total_timesteps=600, episodic_update_len=None)
    assert saved_step("run0") > 0
