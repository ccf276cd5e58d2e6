"""The benchmarks page says what the records say, and the records are those of today's experiments."""

import re

import pytest

from benchmarks import report, store
from benchmarks.experiments import ABLATIONS, EXPERIMENTS, SUITE


def names_in_tables(kind):
    return " ".join(re.findall(rf"<!-- {kind}: (.*) -->", report.PAGE.read_text())).split()


def test_the_tables_are_those_that_the_records_give():
    page = report.PAGE.read_text()
    assert report.filled(page) == page, "run python -m benchmarks.report"


def test_every_row_has_records_and_every_record_is_shown():
    rows, recorded = set(names_in_tables("learning")), {record["name"] for record in store.load("learning")}
    assert rows >= set(SUITE)
    assert recorded >= rows | set(report.RACERS)
    ablations = {f"{task}-{name}" for task in names_in_tables("ablation") for name in ABLATIONS}
    assert recorded <= rows | set(report.RACERS) | ablations | {f"release-{name}" for name in rows}


def test_every_ablation_has_a_record():
    recorded = {record["name"] for record in store.load("learning")}
    tasks = names_in_tables("ablation")
    assert [name for name in ABLATIONS if not recorded & {f"{task}-{name}" for task in tasks}] == []


def test_the_suite_has_the_releases_scores_to_print():
    assert store.load("learning", "release-lander") and store.load("learning", "release-cartpole")


def test_records_have_their_experiments_flags_and_no_seed_is_left_out():
    for name in {record["name"] for record in store.load("learning") if not record["name"].startswith("release-")}:
        records = store.load("learning", name)
        assert [record["seed"] for record in records] == list(range(1, len(records) + 1)), name
        assert all((record["trainer"], record["flags"]) == EXPERIMENTS[name] for record in records), name


def test_uncommitted_code_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ROOT", tmp_path)
    (tmp_path / "script.py").write_text("rate = 1\n")
    store.git("init")
    store.git("add", ".")
    store.git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "-m", "Add")
    assert store.git("rev-parse", "HEAD").startswith(store.provenance()["commit"])
    (tmp_path / "script.py").write_text("rate = 2\n")
    with pytest.raises(SystemExit, match=r"(?s)committed.*script\.py"):
        store.provenance()
