"""The probe's command line, on stand-in trainers that learn, crash or hang."""

import os
import shlex
import signal
import subprocess
import sys
import termios
from pathlib import Path

import filelock
import pytest
from helpers import ENVIRON, python, wait_for

from recurrent_rl.probe._runs import run_probes

ROOT = Path(__file__).parent.parent
TABLE = shlex.join([sys.executable, str(ROOT / "tests" / "tabular_trainer.py")]) + " {env} {steps}"

# It ignores SIGTERM, and so does its child. Both hold the lock until they are dead.
HANGS = """
import fcntl, os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
os.fork()
print("waiting for ever")
open("started", "w")
time.sleep(100)
"""

# It plays long-memory. Its last two words say from how many steps on it knows the practice answers, and the long ones.
SLOW = """
import sys, gymnasium
env, steps = gymnasium.make(sys.argv[1]).unwrapped, int(sys.argv[2])
print(steps, file=open("runs", "a"))
assert steps < 100_000 or sys.argv[4] != "crash"
knows = [word.isdigit() and steps >= int(word) for word in sys.argv[3:]]
is_lucky = steps > 100_000 and sys.argv[4] == "lucky"
env.reset(seed=0)
for _ in range(steps):
    if env.step(2 * env.judged + env.cue * (knows[env.judged] or is_lucky and env.draw < 0.3))[2]:
        env.reset()
"""


def probe(*words):
    return python("-m", "recurrent_rl.probe", *words)


def program(text, *words):
    return shlex.join([sys.executable, "-c", text, "{env}", "{steps}", *words])


def verdicts(result):
    rows = [line for line in result.stdout.splitlines()[:-1] if not line.startswith(" ")]
    return {row[:12].strip(): row[13:28].strip() for row in rows}


def assert_trainer_is_gone():
    with filelock.FileLock("lock", timeout=10) as lock:
        assert lock.is_locked


def test_a_right_trainer_gets_exit_status_0():
    result = probe(TABLE, "--only", "memory", "--masks", "--steps", "4e3")
    assert verdicts(result) == {"control": "ok", "memory": "ok", "masks": "ok"}
    assert result.returncode == 0 and result.stdout.endswith("probe: 3 ok, 0 failed, 0 could not tell\n")


def test_a_fault_fails_its_own_probe():
    result = probe(f"{TABLE} --fault time-limit", "--only", "time-limit", "termination", "--steps", "4000")
    assert verdicts(result) == {"control": "ok", "time-limit": "FAILED", "termination": "ok"}
    assert result.returncode == 1 and "truncation is not bootstrapped" in result.stdout


@pytest.mark.parametrize(
    ("practice", "long", "steps", "word", "runs"),
    [
        ("0", "100000", None, "ok", "80000 240000"),
        ("0", "never", None, "FAILED", "80000 240000"),
        ("0", "lucky", None, "FAILED", "80000 240000"),
        ("0", "crash", None, "FAILED", "80000 240000"),
        ("never", "100000", None, "FAILED", "80000"),
        ("0", "100000", 80_000, "FAILED", "80000"),
    ],
)
def test_a_learner_that_may_only_be_slow_gets_one_longer_run(practice, long, steps, word, runs):
    command = shlex.split(program(SLOW, practice, long))
    found = list(run_probes(command, ["long-memory"], steps, 1, 100, with_control=False))
    assert [verdict.word for _, verdict in found] == [word]
    assert Path("runs").read_text().split() == runs.split()


def test_without_the_control_only_rules_are_judged():
    found = verdicts(probe(f"{TABLE} --fault control", "--masks", "--steps", "2000"))
    assert (found.pop("control"), found.pop("masks")) == ("FAILED", "ok")
    assert list(found.values()) == ["could not tell"] * 7


def test_a_real_script_keeps_to_the_bounds():
    script = shlex.join([sys.executable, str(ROOT / "ppo_lstm.py")])
    result = probe(script + " --env-id {env} --total-timesteps={steps}", "--only", "bounds", "--steps", "500")
    assert verdicts(result) == {"bounds": "ok"} and result.returncode == 0


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("sys.exit(3)", "exit status 3"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("sys.exit(0)", "finished no episode"),
    ],
)
def test_a_command_that_ends_early_gets_its_last_lines_shown(ending, said):
    text = f"import os, sys; print(*range(100), sep='\\n'); os.write(2, b'caf\\xe9 closed'); {ending}"
    result = probe(program(text))
    assert set(verdicts(result).values()) == {"could not tell"} and result.returncode == 2
    assert said in result.stdout and "    99\n    caf\ufffd closed\n" in result.stdout
    assert "    50\n" not in result.stdout


def test_a_command_that_hangs_is_ended_with_its_children():
    result = probe(program(HANGS), "--timeout", "2")
    assert result.returncode == 2 and "--timeout of 2 s" in result.stdout and "waiting for ever" in result.stdout
    assert_trainer_is_gone()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ending_the_probe_ends_the_trainer(number):
    process = subprocess.Popen(
        [sys.executable, "-m", "recurrent_rl.probe", program(HANGS)],
        env=ENVIRON,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a job in the background starts with SIGINT ignored
    )
    wait_for(Path("started").exists, process)
    process.send_signal(number)
    assert process.wait(30) == 128 + number
    assert_trainer_is_gone()


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    words = ["-m", "recurrent_rl.probe", TABLE, "--only", "control", "--steps", "2000"]
    subprocess.run([sys.executable, *words], env=ENVIRON, stderr=terminal, check=True)
    os.write(terminal, b"end")  # so that the read returns, bar or no bar
    assert b"2.00k/2.00k" in os.read(screen, 100_000)


def test_no_shell_reads_the_command():
    words = ["two words", '{"size": 3}', "$HOME", ";", "touch", "made", ">", "made", "#"]
    command = program("import sys; sys.exit(repr(sys.argv[2:]))", *words[:2]) + " " + " ".join(words[2:])
    assert repr(["7", *words]) in probe(command, "--steps", "7").stdout
    assert not Path("made").exists()


def test_the_trainer_needs_no_copy_of_this_package():
    text = "import sys, gymnasium; sys.modules['recurrent_rl'] = None; print(gymnasium.make(sys.argv[1]).reset())"
    assert "action_mask" in probe(program(text)).stdout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([""], "must hold {env}"),
        (["python train.py {env} {step}"], "must hold {steps}"),
        (["python 'train.py {env} {steps}"], "No closing quotation"),
        (["SEED=1 python train.py {env} {steps}"], "'SEED=1' is no program"),
        (["./no-first-line {env} {steps}"], "could not be run"),
        ([TABLE, "--only", "memroy"], "long-memory"),
        ([TABLE, "--steps", "1.5"], "not a whole number"),
        ([TABLE, "--jobs", "0"], "not a positive number"),
        ([TABLE, "--timeout", "nan"], "not a positive number"),
    ],
)
def test_bad_input_is_named(words, said):
    Path("no-first-line").write_text("print(1)")
    Path("no-first-line").chmod(0o755)
    result = probe(*words)
    assert result.returncode == 2 and said in result.stderr and "Traceback" not in result.stderr


def test_the_probe_imports_neither_torch_nor_a_script():
    text = "import sys, recurrent_rl.probe.__main__; print([m for m in sys.modules if m == 'torch' or '_lstm' in m])"
    assert python("-c", text).stdout == "[]\n"
