"""The pytest plugin behind `make audit`: keeps the tests marked `audit`, and reports on them in sentences.

A marked test's docstring says what its failure means, and the mark's arguments name the functions to look at.
Exit status: 0 if all passed, 1 if any failed, 2 if none failed but some could not run.
"""

import inspect
from functools import reduce
from pathlib import Path

import pytest
from helpers import load, original


def reshaped(script, name):
    """Why the checks cannot call the fork's `name` as they call the original's, or None if they can."""
    old, new = (reduce(lambda x, key: getattr(x, key, None), name.split("."), s) for s in (original(script), script))
    if old is None:
        return None  # it belongs to another kind of script
    if new is None:
        return f"the fork has no {name}"
    if not inspect.isfunction(old):
        return None
    expected, found = list(inspect.signature(old).parameters), list(inspect.signature(new).parameters.values())
    needed = [p for p in found[len(expected) :] if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if [p.name for p in found[: len(expected)]] != expected or needed:
        return f"{name} no longer takes ({', '.join(expected)})"
    return None


class Audit:
    def __init__(self, path):
        if not Path(path).expanduser().is_file():
            raise pytest.UsageError(f"no script at {path}")
        try:
            self.script = load(path)
            self.original = original(self.script)
        except (Exception, SystemExit) as error:
            raise pytest.UsageError(f"nothing was checked: cannot import {path} and read its Args: {error!r}") from None
        self.passed, self.failed, self.not_run = set(), {}, {}

    def pytest_collection_modifyitems(self, items):
        # A test for another kind of script has no parameters, which pytest marks as a skip.
        items[:] = [item for item in items if item.get_closest_marker("audit") and not item.get_closest_marker("skip")]

    def names(self, item):
        names = item.get_closest_marker("audit").args
        return [name for name in names if hasattr(self.original, name.split(".")[0])]

    def pytest_runtest_setup(self, item):
        for name in self.names(item):
            if reason := reshaped(self.script, name):
                pytest.skip(reason)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        check, error = item.originalname.removeprefix("test_").replace("_", " "), call.excinfo
        if error is None:
            self.passed |= {check} if call.when == "call" else set()
            return report
        raised_in = Path(error.traceback[-1].path)
        mismatch = error.errisinstance((AttributeError, TypeError, KeyError, ValueError, IndexError))
        if report.skipped or (mismatch and raised_in.parent == Path(__file__).parent and raised_in.stem != "envs"):
            self.not_run.setdefault(check, str(error.value))
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(error.value))
            return report
        look = f"Look at {', '.join(self.names(item))}."
        advice = f"{inspect.getdoc(item.function)} {look}"
        if not error.errisinstance((AssertionError, pytest.fail.Exception)) or raised_in.stem == "envs":
            frames = [entry for entry in error.traceback if Path(entry.path) == Path(self.script.__file__)]
            where = f" in {frames[-1].name}, line {frames[-1].lineno + 1}" if frames else ""
            stopped = f"It stopped{where}: {error.exconly().splitlines()[0]}"
            # A check that the fork's own error has cut short has found nothing of its own.
            advice = f"{advice}\n        {stopped}" if raised_in.stem == "envs" else f"{stopped}\n        {look}"
        self.failed.setdefault(check, advice)
        return report

    def pytest_terminal_summary(self, terminalreporter):
        write, not_run = terminalreporter.write_line, self.not_run.keys() - self.failed.keys()
        write(f"\n{self.script.__file__}, checked as a fork of {self.original.__name__}.py")
        passed = self.passed - self.failed.keys() - not_run
        for check in sorted(passed):
            write(f"ok      {check}")
        for check in sorted(not_run):
            write(f"NOT RUN {check}: {self.not_run[check]}", yellow=True)
        for check, advice in sorted(self.failed.items(), key=lambda item: item[1].startswith("It stopped")):
            write(f"FAILED  {check}\n        {advice}", red=True)
        write(f"audit: {len(passed)} passed, {len(self.failed)} failed, {len(not_run)} not run")

    def pytest_sessionfinish(self, session):
        if self.not_run and not self.failed:
            session.exitstatus = 2
