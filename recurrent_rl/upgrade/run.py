"""Converts the files of one run into a folder that nobody else can see yet."""

import hashlib
import json
import mmap
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from recurrent_rl.upgrade.checkpoint import convert_checkpoint, convert_summary
from recurrent_rl.upgrade.job import FORMAT, Job, Refusal, converting
from recurrent_rl.upgrade.reading import kind_of, read, read_summary
from recurrent_rl.upgrade.replay import convert_replay
from recurrent_rl.upgrade.short import from_short

CHECKPOINTS = ["checkpoint.pt", "best.pt", "agent.pt"]  # the first that a folder has stands for its run


def replays_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("replay*.pt") if re.fullmatch(r"replay(-\d+)?\.pt", path.name))


def main_checkpoint(folder: Path) -> Path:
    for name in CHECKPOINTS:
        if (folder / name).exists():
            return folder / name
    raise Refusal(f"{folder} holds none of {', '.join(CHECKPOINTS)}: give one run's folder, or a file")


class Run:
    """A run's main checkpoint, converted, which the run's other files need."""

    def __init__(self, path: Path, job: Job) -> None:
        self.path, self.job, self.script = path, job, None
        self.summary: dict[str, Any] | None = None  # a short run's, with the settings that it implied
        with converting(path):
            old = read(path)
            if (kind := kind_of(old)) == "replay":
                raise Refusal("it is a replay, and no checkpoint")
            if kind == "short":
                old, self.summary = from_short(old, path.parent, read_summary(path.parent), job)
            elif job.settings:
                raise Refusal("--settings is only for an agent.pt: a checkpoint holds its own")
            elif job.env:
                job.note("a checkpoint keeps its own env settings: the given ones serve only to read enum keys")
            self.is_current = old["format_version"] == FORMAT
            if self.is_current:
                job.note(f"{path} has format {FORMAT} already, so it is only copied")
                self.checkpoint = old
                return
            self.script = job.script_for(old["algorithm"])
            with open(path, "rb") as file:  # so that two copies of a run are still known as one
                run_id = hashlib.file_digest(file, "sha256").hexdigest()[:16]
            self.checkpoint = convert_checkpoint(old, run_id, self.script, job)
            self.checkpoint["processes"] = old.get("processes") or max(len(replays_in(path.parent)), 1)

    def write_checkpoint(self, target: Path) -> None:
        if self.script is None:
            shutil.copyfile(self.path, target)
            return
        with converting(self.path):
            self.script.write(target, self.checkpoint)
            self.script.load_checkpoint(target)  # it must open

    def write_script(self, folder: Path) -> None:
        """A script that refuses a checkpoint names this file as one that opens it."""
        name = f"script-{self.checkpoint['code_hash']}.py"
        if self.script is not None:
            (folder / name).write_bytes(self.script.SOURCE)
        elif (self.path.parent / name).is_file():
            shutil.copyfile(self.path.parent / name, folder / name)

    def write_other(self, path: Path, target: Path) -> None:
        """A replay, or another checkpoint of this run."""
        with converting(path):
            old = read(path)
            kind = kind_of(old)
            if kind == "short":
                raise Refusal("it is of another run: convert it alone")
            if old["format_version"] == FORMAT:
                shutil.copyfile(path, target)
                return
            script = self.job.script_for(old.get("algorithm", self.checkpoint["algorithm"]))
            if kind == "replay":
                script.write(target, convert_replay(old, self.checkpoint, script, self.job))
            else:
                new = convert_checkpoint(old, self.checkpoint["run_id"], script, self.job)
                script.write(target, new)
                target.with_name(f"script-{new['code_hash']}.py").write_bytes(script.SOURCE)

    def write_summary(self, target: Path) -> None:
        with converting(self.path.with_name("summary.json")):
            summary = self.summary or read_summary(self.path.parent)
            if summary is not None and self.script is not None:
                summary = convert_summary(summary, self.checkpoint, self.script, self.job)
            target.write_text(json.dumps(summary, indent=2))

    def write_folder(self, stage: Path) -> Path:
        """All that is in the run's folder. Returns the main checkpoint."""
        folder = self.path.parent
        checkpoint = stage / ("checkpoint.pt" if self.path.name == "agent.pt" else self.path.name)
        self.write_checkpoint(checkpoint)
        self.write_script(stage)
        others = []
        for path in sorted(set(folder.iterdir()) - {self.path}):
            if path.name == "summary.json" and not self.is_current:
                self.write_summary(stage / path.name)
            elif path.name == "best.pt" or path in replays_in(folder) or is_checkpoint(path):
                self.write_other(path, stage / path.name)
            elif path.name != ".lock" and not (stage / path.name).exists():
                others.append(path)
        for path in others:  # last, since only now are all secrets known
            self.copy(path, stage / path.name)
        return checkpoint

    def copy(self, path: Path, target: Path) -> None:
        """A file, link or folder as it is, but for files that repeat a secret, as W&B's do."""
        if path.is_symlink():
            target.symlink_to(path.readlink())
        elif path.is_dir():
            target.mkdir()
            for child in path.iterdir():
                self.copy(child, target / child.name)
        elif not path.is_file():
            self.job.note(f"{path} is left out: it is no plain file")
        elif holds_any(path, self.job.secrets):
            self.job.note(f"{path} is left out: it holds a secret from the env's arguments")
        else:
            shutil.copy2(path, target)


def is_checkpoint(path: Path) -> bool:
    """Users keep copies of checkpoints under names of their own, beside tensors of their own."""
    with suppress(Refusal), converting(path):
        return path.suffix == ".pt" and path.is_file() and kind_of(read(path)) == "checkpoint"
    return False


def holds_any(path: Path, secrets: set[str]) -> bool:
    """Curves and videos hold no settings, and could match a short secret by chance."""
    if not secrets or not path.stat().st_size or path.name.startswith("events.out.") or path.suffix == ".mp4":
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        spellings = [text for secret in secrets for text in (secret, json.dumps(secret)[1:-1])]
        return any(contents.find(text.encode()) >= 0 for text in spellings)
