"""Proves the probe on our scripts, on planted faults and on other libraries, and fills the tables of docs/probe.md.

    python -m benchmarks.probe ppo_lstm dqn_lstm_episodic --seeds 1 2 3
    python -m benchmarks.probe scripts faults peers
    python -m benchmarks.probe                          # only the tables

The exit status is 1 if one of our scripts was not ok on every probe, or a planted fault did not fail its own.
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from collections import Counter
from typing import Any, NamedTuple

from tabulate import tabulate

from benchmarks import store
from benchmarks.probe_faults import FAULTS
from recurrent_rl import SCRIPTS
from recurrent_rl.probe._catalogue import PROBES
from recurrent_rl.probe._judge import FAILED, OK
from recurrent_rl.probe._runs import run_probes

PAGE = store.ROOT / "docs" / "probe.md"
_DEFAULT = [name for name, probe in PROBES.items() if not probe.is_rule]


class _Case(NamedTuple):
    group: str
    words: list[str]  # after `python`
    probes: list[str]


def _cases() -> dict[str, _Case]:
    cases = {}
    for script in SCRIPTS:
        rule = "masks" if "masked" in script or "dqn" in script else "bounds"
        cases[script] = _Case("scripts", [f"{script}.py"], [*_DEFAULT, rule])
    for fault in FAULTS:
        launcher = ["benchmarks/probe_faults.py", fault]
        ppo = "ppo_lstm_masked.py" if fault == "masks" else "ppo_lstm.py"
        cases[f"ppo-{fault}"] = _Case("faults", [*launcher, ppo], [fault])
        if fault != "bounds":
            cases[f"dqn-{fault}"] = _Case("faults", [*launcher, "dqn_lstm_episodic.py"], [fault])
    for peer, probes in [
        ("RecurrentPPO", [*_DEFAULT, "bounds"]),
        ("SB3-PPO", [*_DEFAULT, "bounds"]),
        ("PFRL-DQN", _DEFAULT),
        ("PFRL-DQN-squared-loss", ["rare-reward"]),
    ]:
        cases[peer] = _Case("peers", ["benchmarks/probe_peers.py", peer], probes)
    return cases


CASES = _cases()


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _record(name: str, seed: int, jobs: int) -> bool:
    """Runs and saves a case. Returns whether it came out as it must."""
    case = CASES[name]
    provenance = store.provenance()
    words = [str(store.ROOT / word) if word.endswith(".py") else word for word in case.words]
    flags = ["--env-id", "{env}", "--total-timesteps", "{steps}", "--seed", str(seed)]
    command = [sys.executable, *words, *flags]
    started = _cpu_seconds()
    verdicts = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for the scripts' run folders
        for probe, verdict in run_probes(command, case.probes, None, jobs, timeout=1200, with_control=False):
            print(f"{name}, seed {seed}, {probe}: {verdict.word}. {verdict.reason}", flush=True)
            verdicts[probe] = {"verdict": verdict.word, "share": verdict.share, "episodes": verdict.episodes}
    seconds = round(_cpu_seconds() - started)
    store.save("probe", {"name": name, "seed": seed, "verdicts": verdicts, "cpu_seconds": seconds, **provenance})
    wanted = {"scripts": OK, "faults": FAILED}.get(case.group)
    return wanted is None or all(verdicts[probe]["verdict"] == wanted for probe in case.probes)


def _cell(name: str, probe: str) -> str:
    """The verdicts over the seeds, and the mean share of right episodes."""
    results = [record["verdicts"][probe] for record in store.load("probe", name) if probe in record["verdicts"]]
    counts = Counter(result["verdict"] for result in results)
    words = ", ".join(word if len(counts) == 1 else f"{n} {word}" for word, n in counts.items())
    shares = [result["share"] for result in results if result["share"] is not None]
    return f"{words} ({sum(shares) / len(shares):.0%})" if shares else words


def _summary(name: str) -> tuple[int, str]:
    cells = {probe: _cell(name, probe) for probe in CASES[name].probes}
    others = [f"`{probe}` {cell}" for probe, cell in cells.items() if not cell.startswith(OK)]
    return len(cells) - len(others), ", ".join(others)


def _markdown(rows: list[list[Any]], headers: list[str]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True) if rows else "Not recorded."


def _table(group: str) -> str:
    if group == "faults":
        rows: list[list[Any]] = [
            [probe, plant.__doc__, _cell(f"ppo-{probe}", probe), _cell(f"dqn-{probe}", probe)]
            for probe, plant in FAULTS.items()
        ]
        return _markdown(rows, ["Probe", "Fault", "PPO", "DQN"])
    names = [name for name, case in CASES.items() if case.group == group and store.load("probe", name)]
    return _markdown([[name, *_summary(name)] for name in names], ["Trainer", "Probes ok", "The others"])


def filled(page: str) -> str:
    """Each table stands between `<!-- probe: GROUP -->` and `<!-- end -->`."""
    pattern = r"(?s)(<!-- probe: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda match: f"{match[1]}{_table(match[2])}\n{match[3]}", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = ["scripts", "faults", "peers", *CASES]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(known))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in known]:
        parser.error(f"no case is named {unknown[0]}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = [name for name, case in CASES.items() if name in args.cases or case.group in args.cases]
    wrong = [f"{name}, seed {seed}" for seed in args.seeds for name in names if not _record(name, seed, args.jobs)]
    PAGE.write_text(filled(PAGE.read_text()))
    if wrong:
        sys.exit(f"not as it must be: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
