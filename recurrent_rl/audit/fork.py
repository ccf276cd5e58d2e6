"""Opens the file to be audited, and reads what it and the command line ask of the audit."""

import ast
import dataclasses
import difflib
from pathlib import Path

import pytest

from recurrent_rl.audit.scripts import load


def nearest(name, names):
    return difflib.get_close_matches(name, names, n=1, cutoff=0)[0]


def open_fork(path):
    if not Path(path).expanduser().is_file():
        raise pytest.UsageError(f"no script at {path}")
    try:
        script = load(path)
    except (Exception, SystemExit) as error:
        raise pytest.UsageError(f"nothing was checked: cannot import {path}: {error!r}") from None
    missing = [name for name in ("Args", "Agent", "Runner", "collect", "train") if not hasattr(script, name)]
    if missing or not dataclasses.is_dataclass(script.Args):
        raise pytest.UsageError(
            f"nothing can be checked: the audit calls a fork's parts by name, and {path} has no "
            f"{' or '.join(missing or ['dataclass Args'])}. To judge any trainer from outside, use recurrent-rl-probe"
        )
    if getattr(script, "CHECKPOINT_FORMAT", 0) < 4:
        raise pytest.UsageError(
            f"nothing was checked: {path} is a fork of version 0.3 or earlier (it has no CHECKPOINT_FORMAT of 4). "
            "Audit it with version 0.3 of this package, or carry your edit over to a current script"
        )
    return script


def waived(script):
    """The checks in AUDIT_CHANGED, named as the report names them."""
    names = getattr(script, "AUDIT_CHANGED", [])
    return {" ".join(name.replace("_", " ").lower().split()) for name in ([names] if isinstance(names, str) else names)}


def own_flags(script, settings):
    """The fork's AUDIT_FLAGS, and over them the `settings`, which are words of the form FLAG=VALUE."""
    types = {field.name: str(field.type) for field in dataclasses.fields(script.Args)}

    def field_name(flag):
        if (name := flag.lstrip("-").replace("-", "_")) not in types:
            raise pytest.UsageError(f"the script has no flag {flag!r}. Did you mean {nearest(name, types)!r}?")
        return name

    flags = {field_name(flag): value for flag, value in getattr(script, "AUDIT_FLAGS", {}).items()}
    for setting in settings:
        flag, _, text = setting.partition("=")
        name = field_name(flag)
        try:
            is_text = isinstance(getattr(script.Args, name, None), str) or types[name].startswith("str")
            flags[name] = text if is_text else ast.literal_eval(text[:1].upper() + text[1:])  # false as False
        except (ValueError, SyntaxError):
            raise pytest.UsageError(
                f"--set takes FLAG=VALUE, as in lstm_layers=2, and cannot read {setting!r}"
            ) from None
    return flags
