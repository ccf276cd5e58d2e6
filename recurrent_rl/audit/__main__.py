"""Checks a fork of a training script for the faults that make recurrent RL fail silently.

    recurrent-rl-audit my_fork.py

Exit status: 0 if no check failed, 1 if any did, 2 if some could not run, 4 if the file is no fork of ours.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def main(description: str = __doc__, selection: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.epilog = "Other options go to pytest: -k WORDS picks checks, and --tb=short prints tracebacks."
    parser.add_argument("script")
    parser.add_argument("--set", action="append", default=[], metavar="FLAG=VALUE", help="a flag for the audit's runs")
    parser.add_argument("--seed", type=int, help="seed of the weights, the envs and the runs (default: the script's)")
    parser.add_argument("--departures", action="store_true", help="fail where the fork differs from our departures too")
    known, options = parser.parse_known_args()
    if known.seed is not None:
        if known.seed < 0:
            parser.error("--seed must be 0 or more")
        known.set.append(f"seed={known.seed}")
    options += [f"--set={setting}" for setting in known.set] + ["--departures"] * known.departures
    try:
        import pytest
    except ImportError:
        sys.exit("error: the audit needs pytest: pip install pytest")
    # The fork's repository has its own pytest settings, plugins and conftest.py, which must not steer the audit.
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    here = str(Path(__file__).parent)
    alone = ["-c", os.devnull, f"--rootdir={here}", "--noconftest", "-p", "no:cacheprovider"]
    quiet = ["-qq", "--tb=no", "-rN", "--disable-warnings"]
    sys.path.append(os.getcwd())
    words = [*alone, *quiet, "-p", "recurrent_rl.audit.plugin", f"--script={known.script}", *selection, *options, here]
    sys.exit(pytest.main(words))


if __name__ == "__main__":
    main()
