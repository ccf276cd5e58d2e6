"""The pytest plugin behind the audit: keeps the tests marked `audit`, and reports on them in sentences.

Exit status: 0 if none failed, 1 if any did, 2 if none failed but some could not run.
"""

import inspect
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from recurrent_rl.audit import nans
from recurrent_rl.audit.fork import nearest, open_fork, own_flags, waived
from recurrent_rl.audit.marks import unmet
from recurrent_rl.audit.scripts import find, traits

# A check with several cases gets the first of these that any case has.
RESULTS = ["FAILED", "NOT RUN", "DIFFERS", "CHANGED", "ok", "n/a"]
SECTIONS = {
    "broken": "A fork that fails one of these is broken in any algorithm:",
    "textbook": "A fork that fails one of these differs from textbook {algorithm}:",
    "ours": "Our own departures from the textbook, which a fork is free to drop:",
}
INDENT = "\n" + 8 * " "


def name_of(item):
    return item.originalname.removeprefix("test_").replace("_", " ")


def section_of(item):
    return item.get_closest_marker("audit").kwargs["section"]


def mismatch(error):
    """Why the check could not call the fork, or None if that is not what went wrong."""
    frames = [entry for entry in error.traceback if entry.name != "__getattr__"]  # as nn.Module has one
    raised_in = Path(frames[-1].path)
    if raised_in.parent != Path(__file__).parent or raised_in.stem == "envs":
        return None
    if flag := re.search(r"Args.__init__\(\) got an unexpected keyword argument '(\w+)'", str(error.value)):
        return f"the script has no --{flag[1].replace('_', '-')}"
    if error.errisinstance(AttributeError) and inspect.ismodule(error.value.obj):
        return f"the script has no {error.value.name}"
    if error.errisinstance((AttributeError, TypeError, KeyError, ValueError, IndexError)):
        return str(error.value)
    return None


class Audit:
    def __init__(self, path, settings, departures):
        self.script, self.departures = open_fork(path), departures
        self.script.AUDIT_FLAGS = own_flags(self.script, settings)
        self.changed, self.sections, self.nans = waived(self.script), {}, []
        self.cases = defaultdict(dict)  # {check: {result: what to say about it}}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        # A check for the other algorithm has no parameters, which pytest marks as a skip.
        items[:] = [item for item in items if item.get_closest_marker("audit") and not item.get_closest_marker("skip")]
        items.sort(key=lambda item: not item.get_closest_marker("smoke"))  # for -x: they are quick, and catch much
        self.sections = {name_of(item): section_of(item) for item in items}
        for name in self.changed - self.sections.keys():
            hint = f"Did you mean {nearest(name, self.sections)!r}?"
            raise pytest.UsageError(f"AUDIT_CHANGED names no check: {name!r}. {hint}")

    def pytest_runtest_setup(self, item):
        if name_of(item) in self.changed:
            pytest.skip("")
        if missing := unmet(item):
            pytest.skip(f"the script has no {' or '.join(missing)}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        with pytest.MonkeyPatch.context() as monkeypatch:
            self.nans = nans.watch(self.script, monkeypatch)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if call.excinfo or call.when == "call":
            result, words = self.judge(item, call.excinfo) if call.excinfo else ("ok", "")
            self.cases[name_of(item)].setdefault(result, words)
            if report.failed and result != "FAILED":
                report.outcome, report.longrepr = "skipped", (str(item.path), 0, words)
        return report

    def judge(self, item, error):
        if error.errisinstance(pytest.skip.Exception):
            return "CHANGED" if name_of(item) in self.changed else "n/a", str(error.value)
        if self.nans:
            return "FAILED", f"There is a NaN in {self.nans[0]}, so this check could judge nothing else."
        is_free = section_of(item) == "ours" and not self.departures
        if reason := mismatch(error):
            return "n/a" if is_free else "NOT RUN", reason
        return "DIFFERS" if is_free else "FAILED", self.advice(item, error)

    def advice(self, item, error):
        names = [name for name in item.get_closest_marker("audit").args if find(self.script, name)]
        look = f"Look at {', '.join(names)}." if names else ""
        meaning = f"{inspect.getdoc(item.function)} {look}"
        in_env = Path(error.traceback[-1].path).stem == "envs"
        if error.errisinstance(pytest.fail.Exception):
            return f"{meaning}{INDENT}{error.value}"
        if error.errisinstance(AssertionError) and not in_env:
            return meaning
        frames = [entry for entry in error.traceback if Path(entry.path) == Path(self.script.__file__)]
        where = f" in {frames[-1].name}, line {frames[-1].lineno + 1}" if frames else ""
        stopped = f"It stopped{where}: {error.exconly().splitlines()[0]}"
        # A check that the fork's own error has cut short has found nothing of its own.
        return f"{meaning}{INDENT}{stopped}" if in_env else f"{stopped}{INDENT}{look}".rstrip()

    def results(self):
        return {check: min(cases, key=RESULTS.index) for check, cases in self.cases.items()}

    def line(self, check, result):
        cases = self.cases[check]
        if result in ("FAILED", "DIFFERS"):
            return f"{result:8}{check}{INDENT}{cases[result]}"
        if result == "ok" and "n/a" in cases:
            return f"{result:8}{check} (in part: {cases['n/a']})"
        return f"{result:8}{check}: {cases[result]}" if cases[result] else f"{result:8}{check}"

    def pytest_terminal_summary(self, terminalreporter):
        write, results, kind = terminalreporter.write_line, self.results(), traits(self.script)
        algorithm = "DQN" if "dqn" in kind else "PPO"
        write(f"\n{self.script.__file__}, checked as a {algorithm} script")
        if self.script.AUDIT_FLAGS:
            write(f"with the flags {self.script.AUDIT_FLAGS}")
        for section, title in SECTIONS.items():
            checks = [check for check in sorted(results) if self.sections[check] == section]
            if checks:
                write(f"\n{title.format(algorithm=algorithm)}")
            for check in sorted(checks, key=lambda check: -RESULTS.index(results[check])):  # the worst last
                result = results[check]
                write(self.line(check, result), red=result == "FAILED", yellow=result in ("NOT RUN", "DIFFERS"))
        write("")
        failed = [check for check, result in results.items() if result == "FAILED"]
        if on_purpose := [check for check in failed if self.sections[check] == "textbook"]:
            write(f"If you changed one on purpose, name it in the fork, as in: AUDIT_CHANGED = {on_purpose[:1]}")
        counts = Counter(results.values())
        rare = {"CHANGED": "changed", "DIFFERS": "unlike our departures", "n/a": "not applicable"}
        more = "".join(f", {counts[result]} {words}" for result, words in rare.items() if counts[result])
        write(f"audit: {counts['ok']} passed, {counts['FAILED']} failed, {counts['NOT RUN']} not run{more}")

    def pytest_sessionfinish(self, session):
        found = set(self.results().values())
        if "NOT RUN" in found and "FAILED" not in found:
            session.exitstatus = 2
