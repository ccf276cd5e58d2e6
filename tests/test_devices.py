"""The GPU path, on a pretend device. The tests marked `needs_gpu` take a real one."""

import pytest
import torch
from helpers import command, needs_gpu, one_script, python, resume, saved_step, two_scripts
from pretend_cuda import DeviceError, pretend_cuda

from recurrent_rl.audit.lab import Lab, checkpoint, only, same_weights, scalars, spy, tiny, traits


def lab_on(device, script):
    lab = Lab(script, env="Paid", env_kwargs={"lengths": [-1]})
    lab.agent.to(device)
    lab.runner = script.Runner(lab.runner.envs, lab.agent, 0)
    return lab


@pytest.mark.parametrize("nccl", [False, True], ids=["alone", "nccl"])
def test_a_pretend_gpu_trains_resumes_and_evaluates(script, train, nccl):
    flags = dict(env="AnySpace", env_kwargs={"observations": "nested", "actions": "multi"})
    if nccl:
        masks = "masks" in traits(script)
        flags = dict(env="Masked" if masks else "Paid", env_kwargs={"actions": "multi" if masks else "uneven_box"})
    with pretend_cuda(nccl) as gpu:
        short = dict(total_timesteps=48, eval_episodes=2, eval_interval=40)
        folder, _ = train(**flags, **short, cuda=True)
        path = str(folder / "checkpoint.pt")
        resumed = script.train(script.Args(resume=path, total_timesteps=72))
        assert script.train(script.Args(evaluate=path))["eval_returns"] == resumed["eval_returns"]
    assert gpu.counts["up"] > 72 and bool(gpu.counts["collectives"]) == nccl and resumed["global_step"] >= 72
    assert script.train(script.Args(evaluate=path, cuda=False))["eval_returns"] == resumed["eval_returns"]


@two_scripts
def test_a_pretend_gpu_learns_what_the_cpu_does_and_keeps_its_last_state_there(script, train, monkeypatch):
    flags, kept = dict(env="Paid", total_timesteps=48), spy(monkeypatch, script.Run, "snapshot")
    with pretend_cuda() as gpu:
        folder, _ = train(**flags, cuda=True)
        (run,), state = kept[-1]
        assert all(map(gpu.holds, run.agent.parameters()))
        assert not any(map(gpu.holds, [*state["agent"].values(), *state["optimizer"]["state"][0].values()]))
    assert same_weights(checkpoint(folder), checkpoint(train(**flags)[0]))


@one_script
@pytest.mark.parametrize(
    ("name", "faulty", "message"),
    [
        ("all_sum", lambda x: torch.distributed.all_reduce(x.cpu()), "NCCL"),
        ("discounted_sum", lambda x, discount: x.numpy(), "to numpy"),
        ("to_device", lambda record, device: record, "same device"),
    ],
)
def test_the_pretend_gpu_catches_a_planted_fault(script, train, monkeypatch, name, faulty, message):
    monkeypatch.setattr(script, name, faulty)
    with pretend_cuda(nccl=True), pytest.raises(DeviceError, match=message):
        train(cuda=True)


@one_script
@pytest.mark.parametrize(("has_gpu", "context"), [(True, "spawn"), (False, None)])
def test_workers_are_spawned_where_torch_sees_a_gpu(script, monkeypatch, has_gpu, context):
    contexts = []

    def note_context(makers, context, **_):
        contexts.append(context)
        return script.gym.vector.SyncVectorEnv(makers)

    monkeypatch.setattr(script.gym.vector, "AsyncVectorEnv", note_context)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    with script.open_envs(script.Args(**tiny(script, vector_mode="async"))):
        assert contexts == [context]


@only("ppo")
def test_an_env_step_waits_for_the_device_once(script):
    waits = []
    for steps in (2, 14):
        with pretend_cuda() as gpu:
            lab_on("cuda", script).collect(steps)
        waits.append(gpu.counts["waits"])
    assert waits[1] - waits[0] == 12


@one_script
def test_tf32_is_switched_off_even_if_it_was_on(script, train):
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.fp32_precision = "tf32"
    train(total_timesteps=9)
    assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cudnn.rnn.fp32_precision == "ieee"
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32


@one_script
def test_no_cuda_is_remembered_on_resume(script, train):
    assert resume(script, train()[0], total_timesteps=150)["args"]["cuda"] is False


@needs_gpu
@pytest.mark.parametrize("observations", ["nested", "float_picture", "grid"])
def test_cuda_trains_resumes_and_opens_on_the_cpu(script, train, observations):
    kwargs = {"observations": observations, "actions": "multi" if hasattr(script, "Replay") else "uneven_box"}
    folder, _ = train(env="AnySpace", env_kwargs=kwargs, cuda=True, eval_episodes=2, eval_interval=60, lstm_layers=2)
    path = str(folder / "checkpoint.pt")
    assert script.train(script.Args(resume=path, total_timesteps=200))["global_step"] >= 200
    assert script.train(script.Args(evaluate=path, cuda=False))["eval_return_mean"] == 5


@needs_gpu
def test_cuda_learns_what_the_cpu_learns(script, train):
    flags = dict(env="Masked" if "masks" in traits(script) else "Paid")
    cpu, gpu = (scalars(train(**flags, cuda=x)[0]) for x in (False, True))
    for tag in [tag for tag in cpu if tag.startswith("losses/")]:
        assert gpu[tag] == pytest.approx(cpu[tag], rel=0.02, abs=1e-3), tag


@needs_gpu
@only("ppo")
def test_a_real_gpu_is_waited_for_once_an_env_step(script):
    waits = []
    for steps in (2, 14):
        lab = lab_on("cuda", script)
        with pytest.warns(UserWarning) as caught:
            torch.cuda.set_sync_debug_mode("warn")
            lab.collect(steps)
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    assert waits[1] - waits[0] == 12


@needs_gpu
@pytest.mark.parametrize("fault", [None, "raise"])
def test_one_process_runs_under_nccl_and_an_error_ends_it(script, fault):
    flags = tiny(script, env_kwargs={"fault": fault, "at": 30}, cuda=True, run_dir="run")
    result = python(
        "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", *command(script, **flags), timeout=200
    )
    assert (result.returncode == 0) == (fault is None) and saved_step("run") > 0, result.stderr
