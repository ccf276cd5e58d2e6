"""recurrent-rl-compare, on real runs and on edited copies of one."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text
from torch.utils.tensorboard import SummaryWriter

import ppo_lstm
from recurrent_rl import compare, plots
from recurrent_rl.audit.lab import ROOT, checkpoint, load, spy, tiny
from recurrent_rl.runs import read_curve


def train(folder, script=ppo_lstm, **flags):
    script.train(script.Args(**tiny(script, run_dir=str(folder), **dict(total_timesteps=40, eval_episodes=1) | flags)))


def resume(source, **flags):
    ppo_lstm.train(ppo_lstm.Args(resume=f"{source}/checkpoint.pt", **flags))


def interrupt(monkeypatch, launch, *args, **flags):
    """Ends a launch after one iteration."""
    end_iteration = ppo_lstm.Run.end_iteration
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ppo_lstm.Run, "end_iteration", lambda *given: end_iteration(*given) or sys.exit(143))
        launch(*args, **flags)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("real"))
    return folder


@pytest.fixture
def make_run(real):
    def make(name, score, **settings):
        folder = Path(shutil.copytree(real, f"runs/{name}"))
        saved, summary = checkpoint(folder), json.loads((folder / "summary.json").read_text())
        args = saved["args"] | settings
        torch.save(saved | {"args": args}, folder / "checkpoint.pt")
        (folder / "summary.json").write_text(json.dumps(summary | {"args": args, "eval_return_mean": score}))

    return make


@pytest.fixture
def run(monkeypatch, capsys):
    def command(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["compare", *words])
        compare.main()
        return capsys.readouterr()

    return command


@pytest.fixture
def seeds(run):
    """The number of seeds in each row, by its label."""
    return lambda: {row[0]: int(row[1]) for row in csv.reader(run("runs", "--format", "csv").out.splitlines()[1:])}


def captions(monkeypatch):
    """Collects the texts of the figure that is saved, as matplotlib draws them."""
    texts, save = [], Figure.savefig

    def save_and_read(figure, out):
        save(figure, out)
        texts.extend(text._preprocess_math(text.get_text().strip()) for text in figure.findobj(Text))

    monkeypatch.setattr(Figure, "savefig", save_and_read)
    return texts


def test_seeds_are_grouped_by_what_affects_learning(make_run, run):
    make_run("a", 1.0, seed=1)
    make_run("b", 2.0, seed=2, checkpoint_interval=7, eval_episodes=9, log_info=["x"], vector_mode="async")
    make_run("c", 6.0, seed=3, track=True, torch_threads=2)
    make_run("d", 5.0, seed=1, lstm_layers=0)
    _, with_memory, without = csv.reader(run("runs", "--format", "csv").out.splitlines())
    assert with_memory[:2] == ["ppo_lstm lstm_layers=1", "3"] and without == [
        "ppo_lstm lstm_layers=0",
        "1",
        "5",
        "",
        "",
    ]
    half = 4.302653 * (7 / 3) ** 0.5  # Student's t for 2 degrees of freedom, times the standard error
    assert [float(x) for x in with_memory[2:]] == pytest.approx([3, 3 - half, 3 + half])


def test_unfinished_runs_and_repeated_seeds_are_listed_and_left_out(make_run, run):
    make_run("a", 1.0)
    make_run("again", 100.0)
    make_run("killed", 100.0, seed=2)
    make_run("resumed", 100.0, seed=3, total_timesteps=10**6)
    make_run("unscored", None, seed=4)
    Path("runs/killed/summary.json").unlink()
    out, err = run(*sorted(map(str, Path("runs").iterdir())), "runs/a")
    assert out.splitlines()[2:] == ["| ppo_lstm | 1 | 1 |  |  |"] and len(err.splitlines()) == 4
    assert (
        "again: it repeats seed 1" in err
        and f"resumed: it is unfinished, at step {checkpoint('runs/a')['global_step']}" in err
    )
    assert "killed: it is unfinished" in err and "unscored: its summary.json has no number" in err


def test_a_stopped_resume_does_not_count_with_the_score_of_its_first_part(make_run, run, monkeypatch):
    make_run("a", 1.0)
    make_run("b", 1.0, seed=2)
    interrupt(monkeypatch, resume, "runs/b", total_timesteps=checkpoint("runs/b")["global_step"] + 1)
    out, err = run("runs")
    assert "| ppo_lstm | 1 |" in out and "runs/b: it is unfinished" in err


def test_names_keep_experiments_apart(make_run, seeds):
    for seed, name in enumerate(["monday", "tuesday", "tuesday"]):
        make_run(seed, 1.0, seed=seed, exp_name=name)
    assert seeds() == {"monday": 1, "tuesday": 2}


def test_a_script_that_was_edited_in_place_gets_a_row_of_its_own(seeds):
    Path("ppo_lstm.py").write_text((ROOT / "ppo_lstm.py").read_text() + "\nmasked_mean = lambda x, valid: x.mean()\n")
    fork = load(Path("ppo_lstm.py").resolve())
    for i, (script, seed) in enumerate([(ppo_lstm, 1), (ppo_lstm, 2), (fork, 1)]):
        train(f"runs/{i}", script, seed=seed)
    assert seeds() == {f"ppo_lstm code={ppo_lstm.CODE_HASH}": 2, f"ppo_lstm code={fork.CODE_HASH}": 1}


def test_each_algorithm_has_a_row_with_only_the_flags_that_it_shares(seeds):
    train("runs/a", exp_name="x")
    train("runs/b", load(ROOT / "dqn_lstm_episodic.py"), exp_name="x", total_timesteps=50)
    assert seeds() == {"x (ppo_lstm) total_timesteps=40": 1, "x (dqn_lstm_episodic) total_timesteps=50": 1}


@pytest.mark.parametrize(
    ("name", "before", "shown"),
    [("env", "Paid", tiny(ppo_lstm, "Paid")["env_id"]), ("gamma", 0.5, "gamma=0.5")],
    ids=["env", "setting"],
)
def test_a_fine_tuned_run_is_not_pooled_with_fresh_ones(name, before, shown, seeds):
    train("runs/1", seed=1, gamma=0.9)
    for seed in (2, 3):
        train(f"base{seed}", seed=seed, total_timesteps=20, **{"gamma": 0.9, name: before})
        resume(f"base{seed}", run_dir=f"runs/{seed}", env_id=tiny(ppo_lstm)["env_id"], gamma=0.9, total_timesteps=40)
    (fresh, one), (tuned, two) = seeds().items()
    assert (fresh, one, two) == ("ppo_lstm", 1, 2)
    assert shown in tuned and "total_timesteps=20" in tuned and tuned.endswith("until step 20)")


def test_a_pre_empted_run_is_pooled_unless_its_code_has_changed(seeds, run, monkeypatch):
    train("runs/1", seed=1, total_timesteps=60)
    interrupt(monkeypatch, train, "runs/2", seed=2, total_timesteps=60)
    interrupt(monkeypatch, resume, "runs/2", checkpoint_interval=7)
    resume("runs/2")
    assert len(checkpoint("runs/2")["lineage"]) == 2
    assert seeds() == {"ppo_lstm": 2} and run("runs").err == ""
    with monkeypatch.context() as patch:
        patch.setattr(ppo_lstm, "CODE_HASH", "earlier")
        interrupt(monkeypatch, train, "runs/3", seed=3, total_timesteps=60)
    step = checkpoint("runs/3")["global_step"]
    resume("runs/3")
    assert seeds() == {"ppo_lstm": 2, f"ppo_lstm (code=earlier until step {step})": 1}


def test_resumes_of_one_run_are_not_silently_seeds(run):
    train("base", total_timesteps=20)
    for seed in (2, 3):
        resume("base", run_dir=f"runs/{seed}", seed=seed, total_timesteps=70)
    shutil.rmtree("base")
    assert "runs/2, runs/3 go back to one seed" in run("runs").err


def test_a_setting_that_was_not_saved_gets_a_warning(run):
    for seed in (1, 2):
        train(f"runs/{seed}", seed=seed, env_kwargs={"rewards": np.full(1, seed)})
    assert "a setting that was not saved" in run("runs").err


@pytest.mark.parametrize(("name", "value"), [("eval_max_steps", 3), ("eval_env_kwargs", {"split": "test"})])
def test_runs_that_were_scored_differently_share_no_row_and_no_table(name, value, make_run, run, seeds):
    make_run("a", 1.0)
    make_run("b", 2.0, seed=2, **{name: value})
    make_run("c", 3.0, gamma=0.5)
    out, err = run("runs", "--label", "runs/b", "Mine")
    usual, other = (text.splitlines()[2:] for text in out.split("\n\n"))
    assert len(usual) == 2 and other == [f"| Mine {name}={json.dumps(value)} | 1 | 2 |  |  |"]
    assert "cannot be ranked" in err and len(seeds()) == 3
    out, err = run("runs", "--key", "global_step")  # which no evaluation touches
    assert len(out.splitlines()) == 5 and err == ""


@pytest.mark.parametrize(
    ("score", "text"), [(23456, "23456"), (-9999.6, "-10000"), (1.5e9, "1500000000"), (0.123456, "0.1235")]
)
def test_a_score_is_printed_in_full(score, text, make_run, run):
    make_run("a", score)
    assert f"| 1 | {text} |" in run("runs").out


def test_every_folder_is_followed_or_listed(make_run, real, run):
    for seed, name in enumerate(["here", "linked", "stripped", "damaged"]):
        make_run(name, 1.0, seed=seed)
    Path("runs/linked").rename("elsewhere")
    Path("runs/stripped/checkpoint.pt").unlink()
    Path("runs/damaged/checkpoint.pt").write_text("no zip")
    for name, target in dict(linked="elsewhere", latest="runs/here", circle="runs", broken="gone").items():
        Path("runs", name).symlink_to(Path(target).resolve())
    for name in ("empty", "here/videos", "foreign"):
        Path("runs", name).mkdir()
    Path("runs/foreign/summary.json").write_text('{"accuracy": 1}')
    ppo_lstm.train(ppo_lstm.Args(evaluate=str(real / "checkpoint.pt"), run_dir="runs/evaluation"))
    out, err = run("runs")
    assert out.splitlines()[2:] == ["| ppo_lstm | 3 | 1 | 1 | 1 |"]
    listed = sorted(line.split(":")[0].removeprefix("left out runs/") for line in err.splitlines())
    assert listed == ["broken", "damaged", "empty", "evaluation", "foreign"]


@pytest.mark.parametrize("kind", ["format1", "format3", "short"])
def test_an_old_run_is_listed_with_the_command_that_upgrades_it(kind, make_run, run):
    make_run("new", 1.0)
    shutil.copytree(ROOT / "tests" / "fixtures" / kind / "ppo_lstm", "runs/an old one")
    out, err = run("runs")
    assert len(out.splitlines()) == 3
    assert err.startswith("left out runs/an old one") and "python -m recurrent_rl.upgrade 'runs/an old one' NEW" in err


def test_a_curves_seconds_are_those_of_training():
    with SummaryWriter("run") as writer:
        for step in (30, 60, 90):
            writer.add_scalar("charts/episodic_return", step / 30, step)
        writer.add_scalar("charts/SPS", 10, 100)
    np.testing.assert_allclose(read_curve(Path("run")), [[30, 3, 1], [60, 6, 2], [90, 9, 3]])


def test_a_run_without_the_tag_is_left_out_of_the_plot(make_run, run):
    make_run("a", 1.0)
    train("runs/b", aux_coef=0.0)
    err = run("runs", "--plot", "curves.png", "--tag", "losses/aux_loss").err
    assert "left out of the plot runs/b" in err and err.endswith("wrote curves.png\n")


@pytest.mark.parametrize(
    ("name", "markdown", "spreadsheet", "latex"),
    [
        ("=a|b_50%&$^$", r"=a\|b_50%\&\$^\$", "'=a|b_50%&$^$", r"=a\textbar{}b\_50\%\&\$\^{}\$"),
        ("[a](b)\n*c", r"\[a](b) \*c", "[a](b) *c", "{[}a](b) {*}c"),
        ("__a__ --b,\r\n<c>", r"\_\_a\_\_ --b, \<c>", "__a__ --b, <c>", r"\_\_a\_\_ {-}-b, \ensuremath{<}c"),
    ],
)
def test_a_label_stays_text_in_every_table(name, markdown, spreadsheet, latex, make_run, run):
    make_run("a", 1.0, exp_name=name)
    assert run("runs").out.splitlines()[2:] == [f"| {markdown} | 1 | 1 |  |  |"]
    _, row = csv.reader(run("runs", "--format", "csv").out.splitlines())
    assert row[0] == spreadsheet
    assert run("runs", "--format", "latex").out.splitlines()[4].startswith(f" {latex}")


@pytest.mark.parametrize("groups", [3, 7], ids=["legend", "panels"])
def test_a_label_stays_text_in_the_plot(groups, make_run, run, monkeypatch):
    names = ["_first", "$^$ and \\$", "two\nlines", *"abcd"][:groups]
    for i, name in enumerate(names):
        make_run(i, 1.0, exp_name=name)
    texts = captions(monkeypatch)
    run("runs", "--plot", "out/curves.png", "--x", "seconds")
    assert {(name.replace("\n", " ") + " (n=1)", False) for name in names} <= set(texts)
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")


def test_groups_take_the_users_labels(make_run, run):
    for name, seed, gamma in [("a/1", 1, 0.5), ("a/2", 2, 0.5), ("b", 1, 0.9), ("c", 1, 0.99)]:
        make_run(name, 1.0, seed=seed, gamma=gamma)
    out, _ = run("runs", "--label", "runs/b/", "Far", "--label", "runs/a", "Near, 50% off")
    rows = [line.split(" | ")[:2] for line in out.splitlines()[2:]]
    assert rows == [["| Near, 50% off", "2"], ["| Far", "1"], ["| ppo_lstm gamma=0.99", "1"]]
    for words, message in [
        ("runs X", "of one group, not of 3"),
        ("nowhere X", "of one group, not of 0"),
        ("runs/a/1 X --label runs/a/2 Y", "has two labels"),
        ("runs/a X --label runs/b X", "two groups would have the label 'X'"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run("runs", "--label", *words.split())


def test_the_interquartile_mean_has_a_repeatable_interval_within_the_scores(make_run, run, monkeypatch):
    scores = [500, 20, 500, 480, 500, 100, 440, 500]
    for seed, score in enumerate(scores):
        make_run(seed, score, seed=seed)
    words = ["runs", "--format", "csv", "--statistic", "iqm"]
    drawn = spy(monkeypatch, plots, "estimate")
    out = run(*words, "--plot", "curves.png").out
    assert [args[1] for args, _ in drawn] == ["iqm"] and out == run(*words).out
    head, (_, _, centre, low, high) = csv.reader(out.splitlines())
    assert head[2] == "IQM eval_return_mean" and float(centre) == (440 + 480 + 500 + 500) / 4
    resampled = np.sort(np.random.default_rng(1).choice(scores, (100_000, 8)))[:, 2:6].mean(1)
    assert 0.015 < np.mean(resampled <= float(low)) < 0.04 and float(high) == 500
