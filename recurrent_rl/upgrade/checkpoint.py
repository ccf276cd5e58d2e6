"""Converts a checkpoint, and the summary that goes with it."""

import hashlib
import os
from typing import Any

from recurrent_rl.upgrade.job import FORMAT, Job, Refusal
from recurrent_rl.upgrade.reading import Member, is_stand_in
from recurrent_rl.upgrade.settings import completed, convert_settings
from recurrent_rl.upgrade.weights import convert_weights

SCORES = ["return_mean", "return_std", "return_sampled", "return_no_memory", "episodes_cut", "returns"]


def digest(x: Any, length: int) -> str:
    return hashlib.sha256(repr(x).encode()).hexdigest()[:length]


def build_agent(checkpoint: dict[str, Any], script: Any) -> Any:
    args = script.Args(**checkpoint["args"])
    parts = [script.Part(**part) for part in checkpoint["spaces"]]
    return script.Agent(script.Spaces(parts, args, checkpoint["masked"]), args)


def convert_checkpoint(old: dict[str, Any], run_id: str, script: Any, job: Job) -> dict[str, Any]:
    args, retired = convert_settings(old["args"], script, job)
    listed = ", ".join(f"{name}={value}" for name, value in retired.items())
    job.note(f"training goes on with today's learner, without these settings: {listed}")
    job.note("episodes and random generators start afresh, and the rewards' level and unit go on adapting")
    if "huber_delta" in retired:
        job.note(f"Q-values are divided by {retired['huber_delta']:g}, since rewards are no longer multiplied by it")
    if new_flags := sorted(args.keys() - completed(old["args"]).keys()):
        job.note(f"these settings were not in the old file, and have today's defaults: {', '.join(new_flags)}")
    new = {
        "format_version": FORMAT,
        "algorithm": script.ALGORITHM,
        "code_hash": name_code(old, retired),
        "run_id": run_id,
        "lineage": [],
        "args": args,
        "spaces": convert_spaces(old["spaces"], args, script, job),
        "masked": old.get("masked", False),
        "reports_score": old.get("reports_score", False),
        "processes": old.get("processes", 1),
        "global_step": old["global_step"],
        "train_seconds": old["train_seconds"],
    }
    new |= {"eval_return": old["eval_return"]} if "eval_return" in old else {}
    new |= convert_weights(old, build_agent(new, script), script, job)
    return new | {"fingerprint": script.fingerprint(new)}


def name_code(old: dict[str, Any], retired: dict[str, Any]) -> str:
    """Stands for a hash of the old code. Runs that differ in a way that no flag shows now get different ones."""
    edition = old.get("edition") or f"0.{old['format_version']}"
    source, folder = old["args"]["resume"], old["args"]["run_dir"]
    began_elsewhere = source and folder and os.path.normpath(folder) != os.path.normpath(os.path.dirname(source))
    return f"upgraded-{edition}-{digest(retired, 6)}" + ("-resumed" if began_elsewhere else "")


def convert_spaces(parts: list[dict[str, Any]], args: dict[str, Any], script: Any, job: Job) -> list[dict[str, Any]]:
    """Each leaf is read as it was. A Dict's keys become text, which for an enum only its class can give for sure."""
    paths = [[key_text(key) for key in part["path"]] for part in parts]
    if any(is_stand_in(key) for part in parts for key in part["path"]):
        if job.env:
            found = script.read_spaces(job.env_args(script, args))
            if [part.shape for part in found.parts] != [part["shape"] for part in parts[:-1]]:
                raise Refusal("the env's observations are not those that it was trained on")
            paths = [part.path for part in [*found.parts, found.action]]
        elif any(key is Member for part in parts for key in part["path"]):
            raise Refusal("its observation's keys are an enum's, whose names only the env can tell: give --env-id")
        else:
            job.note("the observation's enum keys were taken as their values. Unless it is a StrEnum, give --env-id")
    return [script.settings(script.Part(**part | {"path": path})) for part, path in zip(parts, paths, strict=True)]


def key_text(key: Any) -> str | int:
    """A plain int may be a place in a Tuple."""
    return key if type(key) is int else str(key.value if isinstance(key, Member) else key)


def convert_summary(old: dict[str, Any], checkpoint: dict[str, Any], script: Any, job: Job) -> dict[str, Any]:
    args, retired = convert_settings(old["args"], script, job)
    keys = ["algorithm", "code_hash", "run_id", "lineage", "processes"]
    unknown: dict[str, Any] = {"versions": {}, **{f"eval_{name}": None for name in SCORES}}
    new = unknown | old | {key: checkpoint[key] for key in keys} | {"args": args, "retired_args": retired}
    if old["global_step"] != checkpoint["global_step"]:  # it is of an earlier launch, so no score of these weights
        new["run_id"] = digest(old, 16)
    return new
