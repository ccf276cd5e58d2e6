"""Spells out the command that resumes a converted checkpoint."""

import importlib
import os
import shlex
from pathlib import Path
from typing import Any

from recurrent_rl import SCRIPTS
from recurrent_rl.upgrade.job import Job, as_flags


def word(path: Path | str) -> str:
    return os.path.join(".", path) if str(path).startswith("-") else str(path)


def launcher(checkpoint: dict[str, Any], path: Path, job: Job) -> list[str]:
    algorithm, processes = checkpoint["algorithm"], checkpoint["processes"]
    python = ["python"] if processes == 1 else ["torchrun", "--standalone", f"--nproc-per-node={processes}"]
    if job.named_script is None and algorithm not in SCRIPTS:  # a fork's run that was current already
        return [*python, word(path.with_name(f"script-{checkpoint['code_hash']}.py"))]
    script = job.named_script or importlib.import_module(algorithm)
    file = Path(str(script.__file__)).resolve()
    if file.is_relative_to(Path.cwd().resolve()):
        return [*python, word(file.relative_to(Path.cwd().resolve()))]
    return [*python, "-m", script.__name__] if script.__name__ in SCRIPTS else [*python, str(file)]


def resume_command(checkpoint: dict[str, Any], path: Path, job: Job, more: list[str]) -> str:
    """It also notes what the user must know before running it."""
    harness, args = importlib.import_module(SCRIPTS[0]), checkpoint["args"]
    flags = {"resume": word(path)}
    if path.name != "checkpoint.pt":
        flags["run_dir"] = word(f"{path.with_suffix('')}-resumed")
    if checkpoint["global_step"] >= args["total_timesteps"]:
        flags["total_timesteps"] = str(2 * checkpoint["global_step"])
        job.note("the run is finished, so the command doubles its length")
    env = harness.named_code(args)
    if env:
        job.note("the command imports the env's code that the run names: run it only if you trust that")
    for name in ("env_kwargs", "eval_env_kwargs"):
        if unsaved := {key: x for key, x in args[name].items() if harness.UNSAVED in repr(x)}:
            env[name] = env.get(name, {}) | unsaved
            job.note(f"no secret or object is saved: in the command, fill in {', '.join(unsaved)}")
    return shlex.join([*launcher(checkpoint, path, job), *as_flags(flags | env), *more])
