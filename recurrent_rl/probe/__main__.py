"""Runs a trainer on small envs, and judges it by what its agent does there.

    recurrent-rl-probe "python any_trainer.py --env-id {env} --total-timesteps {steps}"

Exit status: 0 if every probe is ok, 1 if any FAILED, 2 if none did but some could not tell, or for a bad command.
"""

import argparse
import math
import signal
import sys
from collections import Counter
from contextlib import closing

from tqdm import tqdm

from recurrent_rl.probe._catalogue import PROBES
from recurrent_rl.probe._judge import FAILED, OK, UNSURE
from recurrent_rl.probe._runs import CommandError, run_probes, split_command


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not number > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def _count(text: str) -> int:
    number = _positive(text)
    if not number.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="recurrent-rl-probe", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("command", help="the trainer, in one pair of quotes, with {env} and {steps} in it")
    add("--only", nargs="+", choices=list(PROBES), metavar="NAME", help=f"run these of: {', '.join(PROBES)}")
    add("--masks", action="store_true", help="also probe that action masks hold")
    add("--bounds", action="store_true", help="also probe that Box actions stay within their bounds")
    add("--steps", type=_count, help="steps of every run; by default each probe has its own number")
    add("--jobs", type=_count, default=2, help="runs at a time (default: 2)")
    add("--timeout", type=_positive, default=600, help="seconds that each run may take (default: 600)")
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    names = args.only or [name for name, probe in PROBES.items() if not probe.is_rule]
    names += [name for name in ("masks", "bounds") if getattr(args, name)]

    # The trainers are in process groups of their own, which only an orderly exit ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))

    counts = Counter[str]()
    try:
        words = split_command(args.command)
        with closing(run_probes(words, names, args.steps, args.jobs, args.timeout)) as verdicts:
            for name, verdict in verdicts:
                counts[verdict.word] += 1
                tqdm.write(f"{name:<12} {verdict.word:<15} {verdict.reason}")
                sys.stdout.flush()
    except CommandError as error:
        parser.error(str(error))
    print(f"probe: {counts[OK]} ok, {counts[FAILED]} failed, {counts[UNSURE]} could not tell")
    if counts[FAILED]:
        sys.exit(1)
    if counts[UNSURE]:
        sys.exit(2)


if __name__ == "__main__":
    main()
