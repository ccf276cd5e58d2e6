"""Finds the script that opens a checkpoint. A checkpoint can choose among the four; a fork runs only if it is named."""

import ast
import importlib.util
import shlex
import sys
from pathlib import Path
from types import ModuleType

from recurrent_rl import SCRIPTS


def find_checkpoint(run: Path) -> Path:
    """A run folder stands for its latest checkpoint."""
    run = run.expanduser()
    checkpoint = run / "checkpoint.pt" if run.is_dir() else run
    if not run.exists():
        raise SystemExit(f"error: there is no checkpoint or run folder {run}")
    return checkpoint


def find_script(checkpoint: Path, fork: Path | None) -> ModuleType:
    if fork:
        return _import_file(fork.expanduser().resolve())
    reader = importlib.import_module(SCRIPTS[0])  # all four read files alike
    try:
        saved = reader.read(checkpoint)
    except reader.RunError as error:
        raise SystemExit(f"error: {error}") from None
    copy = checkpoint.with_name(f"script-{saved.get('code_hash')}.py")
    if saved.get("algorithm") in SCRIPTS:
        script = importlib.import_module(saved["algorithm"])
        # The script checks the policy as it loads it, but on a few inputs only, and cannot see a fork's own env.
        if not copy.is_file() or _is_same_code(copy.read_bytes(), script.SOURCE):
            return script
    flag = shlex.join(["--script", str(copy)])
    raise SystemExit(f"error: {checkpoint} was made by a fork or another version. If you trust its code, add: {flag}")


def _is_same_code(one: bytes, other: bytes) -> bool:
    """Comments and layout aside. Neither is run."""
    try:
        return one == other or ast.dump(ast.parse(one)) == ast.dump(ast.parse(other))
    except (SyntaxError, ValueError):
        return False


def _import_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise SystemExit(f"error: --script {path} is no Python file")
    sys.path.append(str(path.parent))  # for the modules beside it
    found = "." not in path.stem and importlib.util.find_spec(path.stem)
    if found and found.origin == str(path):  # under its own name, a spawned worker finds it too
        script = importlib.import_module(path.stem)
    else:  # that name is taken
        spec = importlib.util.spec_from_file_location("_fork", path)
        assert spec and spec.loader
        sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(script)
    if not hasattr(script, "act") or not hasattr(script, "load_agent"):
        raise SystemExit(f"error: --script {path} is no fork of this version's scripts: it lacks `act` or `load_agent`")
    return script
