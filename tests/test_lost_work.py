"""No second process, signal, full disk or damaged file costs a good checkpoint, or passes as one."""

import errno
import fcntl
import io
import os
import resource
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from helpers import one_script, resume, saved_step, started, two_scripts, wait_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recurrent_rl.audit.lab import checkpoint, only, scalars, tiny


@contextmanager
def running(script, first=lambda: None, **flags):
    def train():
        first()
        script.train(script.Args(**tiny(script, total_timesteps=10**6, run_dir="run", **flags)))

    with started(train) as job:
        wait_for(lambda: Path("run").exists() and "charts/SPS" in scalars("run"), job)
        yield job


def before_saving(monkeypatch, name, action):
    """Calls `action` whenever this file of the first run has been written, and has yet to replace the old one."""
    fsync = os.fsync

    def act_and_sync(descriptor):
        if Path(f"run0/{name}.partial").exists():
            action()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", act_and_sync)


def no_room():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@one_script
def test_a_second_writer_is_refused_until_the_first_is_killed(script):
    with running(script, checkpoint_interval=1, vector_mode="async") as first:
        for flags in ({"resume": "run/checkpoint.pt"}, tiny(script, run_dir="run")):
            with pytest.raises(script.RunError, match="in use by another process"):
                script.train(script.Args(**flags))
        first.kill()  # and not its workers
        first.wait()
        assert (step := saved_step("run")) > 0
        assert resume(script, "run", total_timesteps=step + 9)["global_step"] > step


@one_script
@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", ["ENOLCK", "ENOTSUP", "ENOSYS"])
def test_a_disk_that_cannot_lock_takes_a_run(script, train, monkeypatch, code):
    def refuse(*_):
        raise OSError(getattr(errno, code), code)

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert resume(script, train()[0], total_timesteps=150)["global_step"] >= 150


@two_scripts
@pytest.mark.parametrize(("name", "mode"), [("SIGINT", "async"), ("SIGTERM", "sync"), ("SIGKILL", "sync")])
def test_a_stopped_run_resumes(script, capfd, name, mode):
    number, killed = getattr(signal, name), name == "SIGKILL"
    with running(script, checkpoint_interval=int(killed), vector_mode=mode) as job:
        logged = max(scalars("run")["charts/SPS"])
        os.killpg(job.pid, number)  # the whole group, as a terminal does
        assert job.wait() == (-number if killed else 128 + number)
    assert "Traceback" not in capfd.readouterr().err and (step := saved_step("run")) >= logged
    assert resume(script, "run", total_timesteps=step + 50)["global_step"] > step


@one_script
def test_a_closed_terminal_saves_the_last_iteration(script):
    def print_to_nobody():
        reader, writer = os.pipe()
        os.close(reader)
        sys.stdout = io.TextIOWrapper(os.fdopen(writer, "wb", buffering=0), write_through=True)

    with running(script, print_to_nobody, checkpoint_interval=0) as job:
        logged = max(scalars("run")["charts/SPS"])
        os.kill(job.pid, signal.SIGHUP)
        assert job.wait() == 128 + signal.SIGHUP
    assert saved_step("run") >= logged > 0


@one_script
def test_nohup_is_respected_and_the_callers_handlers_come_back(script, train, monkeypatch):
    before_saving(monkeypatch, "checkpoint.pt", lambda: signal.raise_signal(signal.SIGHUP))
    interrupt, hang_up = signal.getsignal(signal.SIGINT), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(checkpoint_interval=1)[1]["global_step"] >= 120
    finally:
        signal.signal(signal.SIGHUP, hang_up)
    assert signal.getsignal(signal.SIGINT) is interrupt


@one_script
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


@only("dqn")
@pytest.mark.parametrize("name", ["checkpoint.pt", "replay.pt"])
def test_a_signal_during_the_last_save_lets_it_finish(script, train, monkeypatch, name):
    before_saving(monkeypatch, name, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train()
    assert saved_step("run0") >= 120 and not list(Path("run0").glob("*.partial"))
    assert torch.load("run0/replay.pt")["time"] >= 40


@two_scripts
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's writer
def test_a_full_disk_is_a_warning_and_a_later_save_succeeds(script, train, monkeypatch, capsys):
    end_iteration, limits, steps = script.Run.end_iteration, resource.getrlimit(resource.RLIMIT_FSIZE), []

    def end_with_a_full_disk(run, *args):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200 if len(steps) in (1, 2) else limits[0], limits[1]))
            end_iteration(run, *args)
            with suppress(OSError, AttributeError):
                run.writer.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        steps.append(saved_step(run.dir))
        assert not list(run.dir.glob("*.partial"))

    monkeypatch.setattr(script.Run, "end_iteration", end_with_a_full_disk)
    folder, summary = train(checkpoint_interval=1, total_timesteps=150)
    assert 0 < steps[0] == steps[1] == steps[2] < steps[3] and saved_step(folder) == summary["global_step"]
    assert capsys.readouterr().out.count("warning: cannot save") == 2
    shown = {event.step for event in EventAccumulator(str(folder)).Reload().Scalars("charts/SPS")}
    assert {steps[0], summary["global_step"]} <= shown  # the curve from before the disk was full is not purged


@one_script
def test_no_room_for_best_pt_does_not_end_the_run(script, train, monkeypatch, capsys):
    before_saving(monkeypatch, "best.pt", no_room)
    assert train(eval_interval=40, eval_episodes=1)[1]["global_step"] >= 120
    assert "best.pt" in capsys.readouterr().out


@one_script
def test_no_room_for_the_last_save_is_an_error_and_keeps_the_old_file(script, train, monkeypatch):
    folder, first = train()
    before_saving(monkeypatch, "checkpoint.pt", no_room)
    with pytest.raises(script.RunError, match=r"checkpoint\.pt.*No space"):
        resume(script, folder, total_timesteps=200)
    assert saved_step(folder) == first["global_step"] and not list(folder.glob("*.partial"))


@only("dqn")
def test_no_room_for_the_replay_leaves_a_summary_and_an_error(script, train, monkeypatch):
    before_saving(monkeypatch, "replay.pt", no_room)
    with pytest.raises(script.RunError, match=r"replay\.pt.*No space"):
        train(eval_episodes=1)
    assert saved_step("run0") >= 120 and '"eval_return_mean": 5' in Path("run0/summary.json").read_text()


@only("dqn")
def test_a_signal_is_heeded_at_once_after_a_save_has_failed(script, train, monkeypatch):
    def interrupt(*_):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the evaluation went on")

    before_saving(monkeypatch, "replay.pt", no_room)
    monkeypatch.setattr(script, "final_scores", interrupt)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train()


@only("dqn")
def test_damage_in_the_middle_of_a_file_is_refused(script, train):
    folder, _ = train()
    for path in (folder / "replay.pt", folder / "checkpoint.pt"):
        contents, saved = bytearray(path.read_bytes()), torch.load(path)
        tensor = saved["arrays"]["state"] if "arrays" in saved else saved["agent"]["encoder.mix.weight"]
        contents[contents.index(tensor.numpy().tobytes()) + 9] ^= 1
        path.write_bytes(contents)
        with pytest.raises(script.RunError, match=f"{path.name}.*damaged"):
            resume(script, folder, total_timesteps=150)


@two_scripts
def test_a_crash_at_step_zero_leaves_the_folder_free(script):
    with pytest.raises(ZeroDivisionError):
        script.train(script.Args(**tiny(script, env_kwargs={"fault": "raise", "at": 2}, run_dir="run")))
    assert script.train(script.Args(**tiny(script, run_dir="run")))["global_step"] >= 120


@one_script
def test_a_resumed_run_replaces_the_curve_that_its_checkpoint_had_not_reached(script, train):
    folder, _ = train(total_timesteps=48)
    older = (folder / "checkpoint.pt").read_bytes()
    resume(script, folder, total_timesteps=200)
    (folder / "checkpoint.pt").write_bytes(older)  # as after kill -9
    last = resume(script, folder, total_timesteps=100)["global_step"]
    assert max(event.step for event in EventAccumulator(str(folder)).Reload().Scalars("charts/SPS")) == last


@one_script
def test_broken_weights_never_reach_the_checkpoint(script, train, monkeypatch):
    end_iteration = script.Run.end_iteration

    def after_a_bad_step(run, runner, metrics):
        if run.global_step > 50:
            run.agent.aux.weight.data[0, 0] = float("nan")
        end_iteration(run, runner, metrics)

    monkeypatch.setattr(script.Run, "end_iteration", after_a_bad_step)
    with pytest.raises(script.RunError, match=r"NaN or infinity in .*the weights"):
        train()
    saved = checkpoint("run0")
    assert saved["global_step"] > 50 and saved["agent"]["aux.weight"].isfinite().all()
