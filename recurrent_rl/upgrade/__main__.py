"""Converts a run folder or a file of versions 0.1 to 0.3, so that today's scripts open it.

    python -m recurrent_rl.upgrade runs/OLD runs/NEW
    python -m recurrent_rl.upgrade old/checkpoint.pt new.pt

The result takes the same greedy actions, and resumes. OLD is only read, and NEW appears whole or not at all.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path

import tyro

from ppo_lstm import Json, Names
from recurrent_rl.upgrade.command import resume_command
from recurrent_rl.upgrade.job import Job, Refusal, load_script
from recurrent_rl.upgrade.run import Run, main_checkpoint, replays_in


def upgrade(
    old: Path,
    new: Path,
    /,
    script: str | None = None,
    env_id: str | None = None,
    env_kwargs: Json | None = None,
    env_wrapper: Names | None = None,
    settings: Json | None = None,
) -> None:
    """Converts OLD, and prints what was dropped and the command that resumes NEW.

    Args:
        old: a run folder, a checkpoint, a replay beside its checkpoint, or a short script's agent.pt
        new: a name that is free. From a file, a name that ends in .pt gives a file, and any other a run folder
        script: for a fork's run, the fork's new file. For an agent.pt, it may name one of the four scripts
        env_id: the run's env, for the files that do not describe it: an agent.pt, and a checkpoint with enum keys
        env_kwargs: that env's keyword arguments
        env_wrapper: module:callable, for each wrapper around that env
        settings: for an agent.pt without a summary.json, the flags that were not defaults, such as {"gamma": 0.99}
    """
    old, new = old.expanduser(), new.expanduser()
    check_paths(old, new)
    env = {"env_id": env_id, "env_kwargs": env_kwargs, "env_wrapper": env_wrapper}
    job = Job(
        named_script=None if script is None else load_script(script),
        env={name: value for name, value in env.items() if value is not None},
        settings=settings or {},
    )
    command: str | None
    nearest = next(folder for folder in new.absolute().parents if folder.exists())  # a rename stays on one disk
    with tempfile.TemporaryDirectory(prefix=".upgrading-", dir=nearest) as scratch:
        (stage := Path(scratch, "new")).mkdir()
        if old.is_dir():
            run = Run(main_checkpoint(old), job)
            checkpoint = new / run.write_folder(stage).name
            command = resume_command(run.checkpoint, checkpoint, job, [])
        else:
            command = convert_file(old, new, stage, job)
        if old.is_file() and new.suffix == ".pt":
            publish({path: new.with_name(path.name) for path in stage.iterdir()})
        else:
            publish({stage: new})
    print(f"wrote {new}", *(f"- {note}" for note in job.notes), sep="\n")
    if command:
        print(f"to resume:\n{command}")


def check_paths(old: Path, new: Path) -> None:
    if not old.exists():
        raise Refusal(f"{old} does not exist")
    if os.path.lexists(new):
        raise Refusal(f"{new} exists already: choose a name that is free")
    if old.is_dir() and new.resolve().is_relative_to(old.resolve()):
        raise Refusal(f"{new} is inside {old}, which must stay as it is: choose a name outside it")


def convert_file(old: Path, new: Path, stage: Path, job: Job) -> str | None:
    """A checkpoint takes its replays along, since a resumed DQN looks for them beside it. Returns the command."""
    is_file, replays = new.suffix == ".pt", replays_in(old.parent)
    if old in replays:
        Run(main_checkpoint(old.parent), job).write_other(old, stage / (new.name if is_file else old.name))
        return None
    run, checkpoint = Run(old, job), new if is_file else new / "checkpoint.pt"
    run.write_checkpoint(stage / checkpoint.name)
    if not is_file:
        run.write_script(stage)
    is_dqn = "save_replay" in run.checkpoint["args"]
    if is_dqn and replays_in(checkpoint.parent):
        job.note(f"no replay is converted, since {checkpoint.parent} holds one: give NEW a folder of its own for that")
        return resume_command(run.checkpoint, checkpoint, job, ["--no-save-replay"])
    for path in replays if is_dqn else []:
        try:
            run.write_other(path, stage / path.name)
        except Refusal as error:  # the user has asked only for the checkpoint
            job.note(f"{error}. It is left out")
    return resume_command(run.checkpoint, checkpoint, job, [])


def publish(moves: dict[Path, Path]) -> None:
    """Gives the finished files their names: all of them, or none."""
    done = []
    try:
        for source, target in moves.items():
            if os.path.lexists(target):
                raise Refusal(f"{target} has appeared in the meantime")
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append(source)
            source.rename(target)
    except BaseException:
        for source in done:
            if not source.exists():
                moves[source].rename(source)
        raise


def main() -> None:
    previous = signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # so that the scratch folder goes
    try:
        tyro.cli(upgrade, description=__doc__, prog="python -m recurrent_rl.upgrade")
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")
    finally:
        signal.signal(signal.SIGTERM, previous)


if __name__ == "__main__":
    main()
