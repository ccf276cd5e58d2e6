"""Runs the user's command on the probes' envs, and leaves none of its processes behind."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from tqdm import tqdm

from recurrent_rl.probe import envs
from recurrent_rl.probe._catalogue import PROBES, Probe
from recurrent_rl.probe._judge import OK, UNSURE, Episode, Verdict, judge

_MODULE = "recurrent_rl_probe_envs"  # the name under which the trainer imports its copy of envs.py
_LAST_LINES = 15
_PATIENCE = 3  # how many times longer the second run of a learner that may be slow is


class CommandError(Exception):
    """The command cannot work, whatever the env."""


def split_command(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise CommandError(f"the command cannot be split into words: {error}") from None
    for placeholder, meaning in [("{env}", "the env's id"), ("{steps}", "the number of steps")]:
        if not any(placeholder in word for word in words):
            raise CommandError(f"the command must hold {placeholder} where the trainer takes {meaning}")
    if not shutil.which(words[0]):
        raise CommandError(
            f"{words[0]!r} is no program that can be run. No shell reads the command: start a script with "
            "`python`, set variables with `env NAME=VALUE`, and spell out ~"
        )
    return words


def run_probes(
    words: list[str], names: list[str], steps: int | None, jobs: int, timeout: float, with_control: bool = True
) -> Generator[tuple[str, Verdict], None, None]:
    """Yields each probe's name and verdict as it ends. The control runs first, if any other needs learning."""
    chosen = [probe._replace(steps=steps or probe.steps) for probe in PROBES.values() if probe.name in names]
    rules = [probe for probe in chosen if probe.is_rule]
    learned = [probe for probe in chosen if not probe.is_rule and probe.name != "control"]
    control = PROBES["control"]._replace(steps=steps or PROBES["control"].steps)
    first = [control] if "control" in names or (learned and with_control) else []

    total = sum(probe.steps for probe in first + learned + rules)
    with tqdm(total=total, unit="step", unit_scale=True, leave=False, disable=None) as bar:
        for name, verdict in _run_all(words, first, jobs, timeout, bar):
            yield name, verdict
            if verdict.word != OK:
                for probe in learned:
                    bar.update(probe.steps)
                    yield probe.name, Verdict(UNSURE, "Not run, because the control was not learned.")
                learned = []
        doubted = {}
        for name, verdict in _run_all(words, learned + rules, jobs, timeout, bar):
            if verdict.may_be_slow and steps is None:
                doubted[name] = verdict
            else:
                yield name, verdict
        # A second chance has a higher bar: an answer that was never trained can lean the right way by luck.
        longer = [PROBES[name]._replace(steps=_PATIENCE * PROBES[name].steps, ok_above=0.9) for name in doubted]
        bar.total = total + sum(probe.steps for probe in longer)
        for name, verdict in _run_all(words, longer, jobs, timeout, bar):
            yield name, verdict if verdict.word == OK else doubted[name]


def _run_all(
    words: list[str], probes: list[Probe], jobs: int, timeout: float, bar: tqdm
) -> Iterator[tuple[str, Verdict]]:
    waiting = list(probes)
    running: list[_Run] = []
    with ExitStack() as cleanup:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(_Run(words, waiting.pop(0), timeout, cleanup))
            time.sleep(0.05)
            for run in list(running):
                before = run.progress
                verdict = run.poll()
                bar.update(run.progress - before)
                if verdict:
                    running.remove(run)
                    yield run.probe.name, verdict


class _Run:
    """The command on one probe's env, in a process group of its own."""

    def __init__(self, words: list[str], probe: Probe, timeout: float, cleanup: ExitStack) -> None:
        self.probe = probe
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.episodes: list[Episode] = []
        self.progress = 0  # in steps, up to the probe's
        self.unread = ""  # the start of a line that is still being written
        self.resources = cleanup.enter_context(ExitStack())

        folder = Path(self.resources.enter_context(tempfile.TemporaryDirectory(prefix="recurrent-rl-probe-")))
        shutil.copyfile(envs.__file__, folder / f"{_MODULE}.py")
        self.record = self.resources.enter_context((folder / "record").open("w+"))
        self.output = folder / "output"
        env_id = f"{_MODULE}:{probe.env_name}"
        command = [word.replace("{env}", env_id).replace("{steps}", str(probe.steps)) for word in words]
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self.resources.enter_context(self.output.open("wb")),
                stderr=subprocess.STDOUT,
                env=_variables(folder),
                start_new_session=True,
            )
        except OSError as error:
            raise CommandError(f"the command could not be run: {error}") from None
        self.resources.callback(self._stop)

    def poll(self) -> Verdict | None:
        """Reads the new episodes. Returns the verdict once the command has ended, or is out of time."""
        status = self.process.poll()
        *lines, self.unread = (self.unread + self.record.read()).split("\n")
        new = [Episode.parse(line) for line in lines]
        self.episodes += new
        self.progress = min(self.progress + sum(episode.steps for episode in new), self.probe.steps)
        if status is None and time.monotonic() < self.deadline:
            return None
        with self.resources:
            verdict = self._verdict(status)
        self.progress = self.probe.steps
        return verdict

    def _verdict(self, status: int | None) -> Verdict:
        if status == 0:
            verdict = judge(self.probe, self.episodes, self.probe.steps)
            if self.episodes:
                return verdict
            problem = verdict.reason
        elif status is None:
            done = f"{self.progress:,} of {self.probe.steps:,} steps"
            problem = f"The command was stopped at the --timeout of {self.timeout:g} s, after {done}."
        elif status < 0:
            problem = f"The command was ended by signal {-status} ({signal.strsignal(-status)})."
        else:
            problem = f"The command crashed, with exit status {status}."
        lines = self.output.read_text(errors="replace").strip().splitlines()[-_LAST_LINES:]
        heading = "Its last lines:" if lines else "It printed nothing."
        return Verdict(UNSURE, "\n    ".join([f"{problem} {heading}", *lines]))

    def _stop(self) -> None:
        """Asks first, so that a launcher such as torchrun can end the workers that it keeps in other groups."""
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self.process.pid, signal.SIGTERM)
            self.process.wait(timeout=2)
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _variables(folder: Path) -> dict[str, str]:
    paths = [str(folder), os.environ.get("PYTHONPATH", "")]
    return {
        "OMP_NUM_THREADS": "1",  # or runs side by side would fight for the cores
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",  # or a command that hangs would keep its last lines
        envs._RECORD_VARIABLE: str(folder / "record"),
    }
