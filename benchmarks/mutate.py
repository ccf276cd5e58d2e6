"""Measures the audit: how many small random changes to a script's algorithm and network does it catch?

    python -m benchmarks.mutate ppo_lstm        # Linux or macOS

Cosmic Ray makes the mutants. One that leaves some short runs the same, bit for bit, does not change behaviour.
One is caught if the audit, with --departures, does not pass it.
"""

import contextlib
import gc
import io
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import parso
import torch
import tyro
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes
from cosmic_ray.mutating import mutate_code

from benchmarks.store import ROOT, provenance, save
from recurrent_rl.audit import __main__ as command
from recurrent_rl.audit import lab

# Slips that a person could make. Cosmic Ray's others, such as << for +, would only pad the rate with type errors.
OPERATORS = re.compile(
    r"core/(ReplaceBinaryOperator_((Add|Sub|Mul|Div)_(Add|Sub|Mul|Div)|BitAnd_BitOr|BitOr_BitAnd|Mod_FloorDiv|Pow_Mul)"
    r"|ReplaceComparisonOperator_(Lt_(LtE|Gt)|LtE_(Lt|Gt)|Gt_(GtE|Lt)|GtE_(Gt|Lt)|Eq_NotEq|NotEq_Eq|Is_IsNot|IsNot_Is)"
    r"|ReplaceUnaryOperator_Delete_\w+|AddNot|NumberReplacer|Replace(True|False|And|Or|Break)With\w+|ZeroIterationForLoop)"
)
SMOOTH = dict(env="Drift", env_kwargs={"lengths": [30, 2, 5], "rewards": [1.0, -3.0], "actions": "multi"})
BOX = dict(env="Drift", env_kwargs={"actions": "uneven_box", "ending": "truncated", "lengths": [30, 3]})
RUNS: dict[str, list[dict[str, Any]]] = {
    "ppo": [SMOOTH, BOX | dict(clip_vloss=True, target_kl=1e-3), BOX | dict(noise_correlation=0.9)],
    "dqn": [SMOOTH, dict(env="Masked", env_kwargs={"ending": "truncated"}, buffer_size=60, reward_scale=2.0)],
    "both": [
        dict(env="Picture", total_timesteps=48, lstm_layers=2, gate_horizon=0, aux_coef=0.0),
        dict(env="Recall", total_timesteps=72, lstm_layers=0, encoder_blocks=1, prev_reward=True),
    ],
}


def mutants(source: str, count: int, seed: int) -> list[tuple[int, str, str]]:
    """A sample of (line, operator, the mutated script), from between the banners of the algorithm and the env."""
    start, stop = source.index("# ---- The algorithm"), source.index("# ---- The env")
    part, candidates = source[start:stop], []
    nodes, lines = list(ast_nodes(parso.parse(part))), part.splitlines()
    for name in sorted(filter(OPERATORS.fullmatch, plugins.operator_names())):
        operator = plugins.get_operator(name)()
        places = [first[0] for node in nodes for first, _ in operator.mutation_positions(node)]
        candidates += [(row, name, operator, i) for i, row in enumerate(places) if "def " not in lines[row - 1]]
    return [
        (source[:start].count("\n") + row, name, source[:start] + mutate_code(part, operator, i) + source[stop:])
        for row, name, operator, i in random.Random(seed).sample(candidates, count)
    ]


def behaviour(path: Path) -> Any:
    script, seen = lab.load(path), []
    for i, flags in enumerate(RUNS["dqn" if "dqn" in lab.traits(script) else "ppo"] + RUNS["both"]):
        summary = script.train(
            script.Args(**lab.tiny(script, run_dir=f"{i}", eval_episodes=1, eval_max_steps=9, **flags))
        )
        logs = {tag: values for tag, values in lab.scalars(f"{i}").items() if tag != "charts/SPS"}
        weights = [x.tolist() for x in lab.checkpoint(f"{i}")["agent"].values()]
        seen.append([weights, logs, [value for key, value in summary.items() if key.startswith("eval_")]])
    return repr(seen)


def audit(path: Path) -> Any:
    """Its exit status. It stops at the first failure, and the quickest checks come first."""
    sys.argv[1:] = [str(path), "--departures", "-x", "--assert=plain", "--basetemp=audit"]
    try:
        command.main()
    except SystemExit as stop:
        return stop.code


def in_a_fork(work: Callable[[Path], Any], source: str) -> Any:
    """The result for a script with this text, or None if that raises or hangs."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        if not (pid := os.fork()):
            with contextlib.suppress(BaseException), contextlib.chdir(folder):
                signal.alarm(120)
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
                Path("mutant.py").write_text(source)
                sender.send(work(Path("mutant.py").resolve()))
            os._exit(0)
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            return None
        finally:
            os.waitpid(pid, 0)


def judge(original: str, mutant: tuple[int, str, str]) -> dict[str, Any]:
    line, operator, source = mutant
    found = in_a_fork(behaviour, source)
    kind = "crashes" if found is None else "same" if found == original else "silent"
    caught = kind != "same" and in_a_fork(audit, source) != 0
    row = {"line": line, "operator": operator, "kind": kind, "caught": caught}
    if kind != "same" and not caught:
        row["text"] = source.splitlines()[line - 1].strip()
        print(f"survived, line {line}, {operator}: {row['text']}", flush=True)
    return row


def main(script: tyro.conf.Positional[str], count: int = 100, seed: int = 1, jobs: int = 2) -> None:
    origin, source = provenance(), (ROOT / f"{script}.py").read_text()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        behaviour(ROOT / f"{script}.py")  # a first run imports for seconds, which each fork would repeat
    gc.freeze()  # or each fork would sweep all of torch as pytest ends
    if (original := in_a_fork(behaviour, source)) is None or in_a_fork(audit, source) != 0:
        raise SystemExit(f"error: {script}.py itself must run, and pass the audit")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        rows = list(pool.map(partial(judge, original), mutants(source, count, seed)))
    print(Counter((row["kind"], "caught" if row["caught"] else "not caught") for row in rows))
    save("mutation", {"name": script, **origin, "seed": seed, "mutants": rows})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
