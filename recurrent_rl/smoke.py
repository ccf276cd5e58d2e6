"""A smoke run for a fork's CI: the audit's few exact checks of whether the script can learn at all.

    recurrent-rl-smoke my_fork.py

Exit status: 0 if no check failed, 1 if any did, 2 if some could not run, 4 if the file is no fork of ours.
"""

from recurrent_rl.audit import __main__ as audit


def main() -> None:
    audit.main(__doc__, ["-m", "smoke"])


if __name__ == "__main__":
    main()
