"""Reads old files without importing or calling anything that they name."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from recurrent_rl.upgrade.job import FORMAT, Refusal


class Member:
    """Stands in for any class that a file names. An enum's member is stored as its class, called on its value."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Dtype:
    """Stands in for numpy's."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


def numpy_scalar(dtype: Dtype, data: bytes) -> str:
    """As text, since only a Dict's keys were stored so."""
    return str(np.frombuffer(data, dtype.code)[0])


def stand_in(name: str) -> Any:
    if name == "builtins.getattr":  # it leads to an enum inside a class, or before Python 3.11.5 to a member
        return lambda owner, attribute: Member
    if name == "numpy.dtype":
        return Dtype
    return numpy_scalar if name.endswith("multiarray.scalar") else Member


def is_stand_in(x: Any) -> bool:
    return x is Member or isinstance(x, Member | Dtype)


def read(path: Path) -> Any:
    """A file's contents. Only the keys in a checkpoint's `spaces` may be stand-ins."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not check them
                raise Refusal("it is damaged: a checksum is wrong")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(stand_in(name), name) for name in names]):
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (zipfile.BadZipFile, ValueError) as error:
        raise Refusal("it is damaged, or is no file of these scripts") from error
    except (pickle.UnpicklingError, TypeError) as error:
        raise Refusal("it holds objects that none of these scripts wrote") from error
    outside_spaces = contents | {"spaces": None} if isinstance(contents, dict) else contents
    if any(map(is_stand_in, tree_leaves(outside_spaces))):
        raise Refusal(f"it holds objects that none of these scripts wrote: {', '.join(sorted(names))}")
    return contents


def kind_of(contents: Any) -> str:
    """One of "short", "checkpoint" and "replay"."""
    keys = contents.keys() if isinstance(contents, dict) else set()
    if keys >= {"mix.weight", "normaliser.mean"}:
        return "short"
    if not (keys >= {"format_version", "args"} and keys & {"agent", "arrays"}):
        raise Refusal("it is no checkpoint, replay or agent.pt of these scripts")
    if contents["format_version"] not in range(1, FORMAT + 1):
        raise Refusal(f"it has format {contents['format_version']!r}, and this version knows 1 to {FORMAT}")
    return "checkpoint" if "agent" in keys else "replay"


def read_summary(folder: Path) -> dict[str, Any] | None:
    path = folder / "summary.json"
    try:
        summary = json.loads(path.read_bytes())
        return summary | {"args": {**summary["args"]}}
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise Refusal(f"{path} is damaged, or is no summary of these scripts") from error
