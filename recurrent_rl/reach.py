"""How much memory does a trained agent use? Scores it with its memory cut to the last 1, 2, 4, ... observations.

    recurrent-rl-reach runs/NAME
    recurrent-rl-reach runs/NAME/best.pt --lengths 10 11 12 --eval-episodes 200 --plot best.png

Other flags are the script's, as with --evaluate: --env-id, --env-kwargs, --env-wrapper, --eval-episodes, --seed...
It runs on the CPU, and writes nothing but the plot.
"""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tyro

from recurrent_rl.loading import find_checkpoint, find_script
from recurrent_rl.windows import ShortMemory

try:
    from matplotlib.figure import Figure

    from recurrent_rl.intervals import estimate
    from recurrent_rl.plots import save
    from recurrent_rl.tables import number, table
except ImportError as error:
    raise SystemExit(f"error: {error}: pip install matplotlib scipy tabulate") from None

_ENOUGH = 0.9  # a length is enough if it keeps this share of what whole memory gains over one observation


class Scores(NamedTuple):
    """The returns of the same episodes."""

    whole: np.ndarray
    cut: dict[int, np.ndarray]  # by length
    with_real_actions: dict[int, np.ndarray]  # empty for an agent that is not told its previous action


def measure(script: Any, args: Any, lengths: Sequence[int] = ()) -> Scores:
    """Scores the checkpoint in `args.evaluate`. With no `lengths`, they double until two in a row are enough."""
    args, saved = script.resolve_args(args)
    args = dataclasses.replace(args, cuda=False)
    script.require(args.eval_episodes > 1, "an interval needs --eval-episodes 2 or more")
    is_recorded = args.run_dir or args.track or args.capture_video
    script.require(not is_recorded, "this tool records nothing: leave out --run-dir, --track and --capture-video")
    agent = object.__new__(script.Run).build_agent(args, saved)  # a whole Run would make a folder
    whole = script.evaluate(agent, args)

    def sweep(real_actions: bool) -> dict[int, np.ndarray]:
        cut = {}
        for length in sorted({1, *lengths}) if lengths else (2**power for power in itertools.count()):
            with mock.patch.object(script, "act", memory := ShortMemory(script.act, length, real_actions)):
                cut[length] = script.evaluate(agent, args)
            if not lengths and (not memory.has_cut or _shortest_enough(cut, whole) not in (None, length)):
                break
        return cut

    sees_actions = getattr(args, "prev_action", True)
    return Scores(whole, cut=sweep(False), with_real_actions=sweep(True) if sees_actions else {})


def _shortest_enough(cut: dict[int, np.ndarray], whole: np.ndarray) -> int | None:
    """The length from which on all are enough. It is 1 if what memory gains may be noise."""
    gain, least_gain, _ = estimate(whole - cut[1])
    if least_gain <= 0:
        return 1
    enough = itertools.takewhile(lambda length: (cut[length] - cut[1]).mean() >= _ENOUGH * gain, reversed(cut))
    return min(enough, default=None)


def answer(scores: Scores) -> str:
    enough = _shortest_enough(scores.cut, scores.whole)
    if enough == 1:
        gain, low, high = map(number, estimate(scores.whole - scores.cut[1]))
        return f"No gain from memory shows: it adds {gain} to the return, with a 95% interval from {low} to {high}."
    too_few = max(length for length in scores.cut if enough is None or length < enough)
    if enough is None:
        span = f"more than its last {too_few}"
    else:
        span = f"its last {enough}" if enough == too_few + 1 else f"its last {too_few + 1} to {enough}"
    line = f"The agent needs {span} observations to keep {_ENOUGH:.0%} of what memory gains"
    relayed = scores.with_real_actions and _shortest_enough(scores.with_real_actions, scores.whole)
    if relayed and relayed <= too_few:
        line += f", or only {relayed} if told its real actions, which can carry older information"
    return f"{line}."


def _series(scores: Scores) -> dict[str, dict[int, np.ndarray]]:
    series = {"Return": scores.cut, "Told its real actions": scores.with_real_actions}
    return {name: cut for name, cut in series.items() if cut}


def _table(scores: Scores) -> str:
    def figures(returns: np.ndarray | None) -> list[str]:
        return [""] * 3 if returns is None else [number(x) for x in estimate(returns)]

    series = _series(scores)
    head = ["Observations", *(word for name in series for word in (name, "95% from", "95% to"))]
    rows = []
    for length in sorted({*scores.cut, *scores.with_real_actions}):
        rows.append([str(length), *(x for cut in series.values() for x in figures(cut.get(length)))])
    return table(head, [*rows, ["all", *figures(scores.whole) * len(series)]])


def _figure(scores: Scores) -> Figure:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    mean, low, high = estimate(scores.whole)
    axes.axhline(mean, color="0.3", linestyle="--", label="Whole memory")
    axes.axhspan(low, high, color="0.3", alpha=0.1, linewidth=0)
    for name, cut in _series(scores).items():
        mean, low, high = estimate(np.transpose(list(cut.values())))
        (line,) = axes.plot(list(cut), mean, marker="o", label="Cut" if cut is scores.cut else f"Cut, {name.lower()}")
        axes.fill_between(list(cut), low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="observations remembered", ylabel="mean return, with its 95% interval")
    axes.grid(visible=True, alpha=0.3)
    axes.legend()
    return figure


@dataclasses.dataclass
class _Flags:
    run: tyro.conf.Positional[Path]  # a run's folder, or its checkpoint.pt or best.pt
    script: Path | None = None  # the fork that wrote the checkpoint, or the run's own copy of it
    lengths: tuple[int, ...] = ()  # those to try besides 1; by default they double until two in a row are enough
    plot: Path = Path("reach.png")  # picture file to draw the scores into


def main() -> None:
    flags, others = tyro.cli(_Flags, description=__doc__, return_unknown_args=True)
    if min(flags.lengths, default=1) < 1:
        raise SystemExit("error: --lengths must be 1 or more")
    checkpoint = find_checkpoint(flags.run)
    script = find_script(checkpoint, flags.script)

    def report(args: Any) -> None:
        scores = measure(script, args, flags.lengths)
        print(f"{_table(scores)}\n\n{answer(scores)}", flush=True)
        save(_figure(scores), flags.plot.expanduser())

    # The script reads its own flags, and so applies its own rules to them.
    argv = [sys.argv[0], *others, f"--evaluate={checkpoint}"]
    with mock.patch.object(sys, "argv", argv), mock.patch.object(script, "train", report):
        script.main()


if __name__ == "__main__":
    main()
