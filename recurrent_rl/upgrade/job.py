"""What the user has asked for, and what they will be told."""

import importlib
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recurrent_rl import SCRIPTS
from recurrent_rl.loading import find_script

FORMAT = 4  # the one that this tool writes


class Refusal(Exception):
    """Why nothing was converted."""


@contextmanager
def converting(path: Path) -> Iterator[None]:
    """Names the file in any error: a foreign file or a fork can fail in many ways."""
    try:
        yield
    except Exception as error:
        explains_itself = isinstance(error, Refusal | OSError) or type(error).__name__ == "RunError"
        cause = error if explains_itself else f"{type(error).__name__}: {error}"
        raise Refusal(f"cannot convert {path}: {cause}") from error


def as_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        value = json.dumps(value) if isinstance(value, dict) else value
        words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])]
    return words


def load_script(name: str) -> Any:
    """A Python file, or one of the four scripts by its name."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name.removesuffix(".py") not in SCRIPTS:
            raise Refusal(f"--script {name} is no file, nor one of {', '.join(SCRIPTS)}")
        return importlib.import_module(name.removesuffix(".py"))
    try:
        script = find_script(Path(), fork=path)
    except Exception as error:
        raise Refusal(f"--script {name} cannot be imported: {error!r}") from error
    if getattr(script, "CHECKPOINT_FORMAT", None) != FORMAT:
        raise Refusal(f"--script {name} does not write format {FORMAT}: make your changes again in a new script")
    return script


@dataclass
class Job:
    named_script: Any = None
    env: dict[str, Any] = field(default_factory=dict)  # the env's flags that are on the command line
    settings: dict[str, Any] = field(default_factory=dict)  # of a short run that has no summary
    notes: list[str] = field(default_factory=list)
    secrets: set[str] = field(default_factory=set)  # what was taken out of the settings

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def script_for(self, algorithm: str) -> Any:
        """A file can only choose among the four scripts. Any other code runs because the user named it."""
        if self.named_script is None:
            if algorithm not in SCRIPTS:
                raise Refusal(f"it is from the fork {algorithm!r}: give that fork's new file as --script")
            return importlib.import_module(algorithm)
        named = self.named_script.ALGORITHM
        was_never_renamed = algorithm in SCRIPTS and named not in SCRIPTS
        if named != algorithm and not was_never_renamed:
            raise Refusal(f"it is from {algorithm!r}, and the ALGORITHM of --script is {named!r}")
        if named not in SCRIPTS:
            self.note("an old file does not record what a fork computed: check --evaluate against the old score")
        return self.named_script

    def env_args(self, script: Any, args: dict[str, Any]) -> Any:
        """Settings with which the env may be opened: any code that they name, the user has named too."""
        unnamed = {}
        for name, value in script.named_code(args | {"eval_env_kwargs": {}}).items():
            if name not in self.env or (isinstance(value, dict) and value.keys() - self.env[name].keys()):
                unnamed[name] = value
        if unnamed:
            flags = shlex.join(as_flags(unnamed))
            raise Refusal(f"its env must be opened, and that runs code which it names. If you trust it, add: {flags}")
        env_kwargs = args["env_kwargs"] | self.env.get("env_kwargs", {})
        return script.Args(**args | self.env | {"env_kwargs": env_kwargs})
