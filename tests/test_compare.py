"""recurrent-rl-compare, on folders that a real run was copied into."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from freeze import FIXTURES
from helpers import saved_step
from matplotlib.figure import Figure
from matplotlib.text import Text
from torch.utils.tensorboard import SummaryWriter

import ppo_lstm
from benchmarks import plot
from recurrent_rl import compare
from recurrent_rl.audit.lab import checkpoint, spy, tiny


@pytest.fixture
def make_run():
    ppo_lstm.train(ppo_lstm.Args(**tiny(ppo_lstm, run_dir="real", eval_episodes=1)))

    def make(name, score, **settings):
        folder = Path(shutil.copytree("real", f"runs/{name}"))
        saved, summary = checkpoint(folder), json.loads((folder / "summary.json").read_text())
        torch.save(saved | {"args": saved["args"] | settings}, folder / "checkpoint.pt")
        (folder / "summary.json").write_text(json.dumps(summary | {"eval_return_mean": score}))

    return make


def short_run(name, score, **settings):
    """What a script in short/ leaves. It need not end on `total_timesteps`, nor log its speed with its returns."""
    with SummaryWriter(f"runs/{name}") as writer:
        for step in (30, 60, 90):
            writer.add_scalar("charts/episodic_return", score * step / 90, step)
        writer.add_scalar("charts/SPS", 10, 100)
    torch.save({"weight": torch.zeros(1)}, f"runs/{name}/agent.pt")
    args = dict(exp_name="short_ppo_lstm", env_id=tiny(ppo_lstm)["env_id"], seed=1, total_timesteps=120, gamma=0.9)
    summary = dict(args=args | settings, global_step=100, sps=10, eval_return_mean=score, eval_return_no_memory=0)
    Path(f"runs/{name}/summary.json").write_text(json.dumps(summary))


def resume(source, **flags):
    ppo_lstm.train(ppo_lstm.Args(resume=f"{source}/checkpoint.pt", **flags))


def captions(monkeypatch):
    """Collects the texts of the figure that is saved, as matplotlib draws them."""
    texts, save = [], Figure.savefig

    def save_and_read(figure, out):
        save(figure, out)
        texts.extend(text._preprocess_math(text.get_text().strip()) for text in figure.findobj(Text))

    monkeypatch.setattr(Figure, "savefig", save_and_read)
    return texts


def run(monkeypatch, capsys, *words):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["compare", *words])
    compare.main()
    return capsys.readouterr()


def test_seeds_are_grouped_by_what_affects_learning(make_run, monkeypatch, capsys):
    make_run("a", 1.0, seed=1)
    make_run("b", 2.0, seed=2, checkpoint_interval=7, eval_episodes=9, log_info=["x"], vector_mode="async")
    make_run("c", 6.0, seed=3, track=True, torch_threads=2)
    make_run("d", 5.0, seed=1, lstm_layers=0)
    _, with_memory, without = csv.reader(run(monkeypatch, capsys, "runs", "--format", "csv").out.splitlines())
    assert with_memory[:2] == ["ppo_lstm lstm_layers=1", "3"] and without == [
        "ppo_lstm lstm_layers=0",
        "1",
        "5",
        "",
        "",
    ]
    half = 4.302653 * (7 / 3) ** 0.5  # Student's t for 2 degrees of freedom, times the standard error
    assert [float(x) for x in with_memory[2:]] == pytest.approx([3, 3 - half, 3 + half])


def test_unfinished_runs_and_repeated_seeds_are_listed_and_left_out(make_run, monkeypatch, capsys):
    make_run("a", 1.0)
    make_run("again", 100.0)
    make_run("killed", 100.0, seed=2)
    make_run("resumed", 100.0, seed=3, total_timesteps=10**6)
    make_run("unscored", None, seed=4)
    Path("runs/killed/summary.json").unlink()
    out, err = run(monkeypatch, capsys, *sorted(map(str, Path("runs").iterdir())), "runs/a")
    assert out.splitlines()[2:] == ["| ppo_lstm | 1 | 1 |  |  |"] and len(err.splitlines()) == 4
    assert "again: it repeats seed 1" in err and f"resumed: it is unfinished, at step {saved_step('real')}" in err
    assert "killed: it is unfinished" in err and "unscored: its summary.json has no number" in err


def test_names_keep_experiments_apart_only_if_they_share_a_seed(make_run):
    make_run("a", 1.0, seed=1, exp_name="monday")
    make_run("b", 1.0, seed=2, exp_name="tuesday")
    assert list(compare.group([Path("runs")])) == ["monday+tuesday"]
    make_run("c", 1.0, seed=1, exp_name="tuesday")
    assert {label: len(runs) for label, runs in compare.group([Path("runs")]).items()} == {"monday": 1, "tuesday": 2}


@pytest.mark.parametrize("how", ["new folder", "copied folder", "twice", "source deleted"])
def test_resumes_of_one_run_are_not_silently_seeds(how, monkeypatch, capsys):
    ppo_lstm.train(ppo_lstm.Args(**tiny(ppo_lstm, run_dir="base", total_timesteps=20, eval_episodes=1)))
    for seed, source in [(2, "base"), (3, Path("base").resolve())]:
        if how == "copied folder":
            source = shutil.copytree(source, f"runs/{seed}")
        if how == "twice":
            resume(source, run_dir=f"between{seed}", seed=seed, total_timesteps=40)
            source = f"between{seed}"
        resume(source, run_dir=f"runs/{seed}", seed=seed, total_timesteps=70)
    if how == "source deleted":
        shutil.rmtree("base")
    expected = "runs/3 was resumed from a run that cannot" if how == "source deleted" else "runs/2, runs/3 go back"
    assert expected in run(monkeypatch, capsys, "runs").err


def test_resumes_of_different_runs_get_no_warning(monkeypatch, capsys):
    for seed, folder in [(1, "runs/1"), (2, "base2"), (3, "base3")]:
        ppo_lstm.train(ppo_lstm.Args(**tiny(ppo_lstm, run_dir=folder, seed=seed, total_timesteps=20, eval_episodes=1)))
        resume(folder, run_dir=f"runs/{seed}", total_timesteps=40)
    monkeypatch.chdir("runs")
    out, err = run(monkeypatch, capsys, ".")
    assert "| ppo_lstm | 3 |" in out and err == ""


def test_every_folder_is_followed_or_listed(make_run, monkeypatch, capsys):
    for seed, name in enumerate(["here", "linked", "stripped"]):
        make_run(name, 1.0, seed=seed)
    Path("runs/linked").rename("elsewhere")
    Path("runs/stripped/checkpoint.pt").unlink()
    for name, target in dict(linked="elsewhere", latest="runs/here", circle="runs", broken="gone").items():
        Path("runs", name).symlink_to(Path(target).resolve())
    for name in ("empty", "here/videos", "foreign"):
        Path("runs", name).mkdir()
    Path("runs/foreign/summary.json").write_text('{"accuracy": 1}')
    ppo_lstm.train(ppo_lstm.Args(evaluate="real/checkpoint.pt", run_dir="runs/evaluation"))
    out, err = run(monkeypatch, capsys, "runs")
    assert out.splitlines()[2:] == ["| ppo_lstm | 2 | 1 | 1 | 1 |"]
    listed = sorted(line.split(":")[0].removeprefix("left out runs/") for line in err.splitlines())
    assert listed == ["broken", "empty", "evaluation", "foreign", "stripped"]


def test_a_resume_leaves_an_old_run_in_its_group():
    for seed in (1, 2):
        saved = checkpoint(shutil.copytree(FIXTURES / "format1" / "ppo_lstm", f"runs/{seed}"))
        saved["args"] |= {"seed": seed, "total_timesteps": saved["global_step"] + seed - 1}
        torch.save(saved, f"runs/{seed}/checkpoint.pt")
    resume("runs/2", eval_episodes=0)
    old, new = checkpoint("runs/1"), checkpoint("runs/2")
    new["args"]["total_timesteps"] = old["args"]["total_timesteps"]  # it was raised only so that there was work to do
    torch.save(new, "runs/2/checkpoint.pt")
    assert new["args"].keys() > old["args"].keys()
    assert {label: len(runs) for label, runs in compare.group([Path("runs")]).items()} == {"ppo_lstm": 2}


def test_short_runs_are_read_beside_full_ones(make_run, monkeypatch, capsys):
    make_run("full", 7.0)
    short_run("s1", 1.0)
    short_run("s2", 1.0, seed=2)
    short_run("s3", 4.0, gamma=0.5)
    short_run("s4", 5.0, seed=3, exp_name="short_ppo_lstm_masked")
    out, err = run(monkeypatch, capsys, "runs", "--format", "csv", "--plot", "curves.png")
    assert [row[:3] for row in csv.reader(out.splitlines()[1:])] == [
        ["ppo_lstm", "1", "7"],
        ["short_ppo_lstm gamma=0.9", "2", "1"],
        ["short_ppo_lstm gamma=0.5", "1", "4"],
        ["short_ppo_lstm_masked", "1", "5"],
    ]
    assert err == "wrote curves.png\n"
    np.testing.assert_allclose(compare.read_curve(Path("runs/s3")), [[30, 3, 4 / 3], [60, 6, 8 / 3], [90, 9, 4]])
    _, err = run(monkeypatch, capsys, "runs", "--plot", "curves.png", "--tag", "losses/entropy")
    assert "left out of the plot runs/s1" in err and err.endswith("wrote curves.png\n")
    short_run("s5", 1.0, exp_name="short_dqn", total_timesteps=99)
    assert "| short_dqn total_timesteps=99 |" in run(monkeypatch, capsys, "runs").out


@pytest.mark.parametrize(
    ("name", "markdown", "spreadsheet", "latex"),
    [
        ("=a|b_50%&$^$", r"=a\|b_50%\&\$^\$", "'=a|b_50%&$^$", r"=a\textbar{}b\_50\%\&\$\^{}\$"),
        ("[a](b)\n*c", r"\[a](b) \*c", "[a](b) *c", "{[}a](b) {*}c"),
        ("__a__ --b,\r\n<c>", r"\_\_a\_\_ --b, \<c>", "__a__ --b, <c>", r"\_\_a\_\_ {-}-b, \ensuremath{<}c"),
    ],
)
def test_a_label_stays_text_in_every_table(name, markdown, spreadsheet, latex, monkeypatch, capsys):
    short_run("a", 1.0, exp_name=name)
    assert run(monkeypatch, capsys, "runs").out.splitlines()[2:] == [f"| {markdown} | 1 | 1 |  |  |"]
    _, row = csv.reader(run(monkeypatch, capsys, "runs", "--format", "csv").out.splitlines())
    assert row[0] == spreadsheet
    assert run(monkeypatch, capsys, "runs", "--format", "latex").out.splitlines()[4].startswith(f" {latex}")


@pytest.mark.parametrize("groups", [3, 7], ids=["legend", "panels"])
def test_a_label_stays_text_in_the_plot(groups, monkeypatch, capsys):
    names = ["_first", "$^$ and \\$", "two\nlines", *"abcd"][:groups]
    for i, name in enumerate(names):
        short_run(i, 1.0, exp_name=name)
    texts = captions(monkeypatch)
    run(monkeypatch, capsys, "runs", "--plot", "out/curves.png", "--x", "seconds")
    assert {(name.replace("\n", " ") + " (n=1)", False) for name in names} <= set(texts)
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")


def test_groups_take_the_users_labels(monkeypatch, capsys):
    for name, seed, gamma in [("a/1", 1, 0.5), ("a/2", 2, 0.5), ("b", 1, 0.9), ("c", 1, 0.99)]:
        short_run(name, 1.0, seed=seed, gamma=gamma)
    out, _ = run(monkeypatch, capsys, "runs", "--label", "runs/b/", "Far", "--label", "runs/a", "Near, 50% off")
    rows = [line.split(" | ")[:2] for line in out.splitlines()[2:]]
    assert rows == [["| Near, 50% off", "2"], ["| Far", "1"], ["| short_ppo_lstm gamma=0.99", "1"]]
    for words, message in [
        ("runs X", "of one group, not of 3"),
        ("nowhere X", "of one group, not of 0"),
        ("runs/a/1 X --label runs/a/2 Y", "has two labels"),
        ("runs/a X --label runs/b X", "two groups would have the label 'X'"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(monkeypatch, capsys, "runs", "--label", *words.split())


def test_the_interquartile_mean_has_a_repeatable_interval_within_the_scores(monkeypatch, capsys):
    scores = [500, 20, 500, 480, 500, 100, 440, 500]
    for seed, score in enumerate(scores):
        short_run(seed, score, seed=seed)
    words = ["runs", "--format", "csv", "--statistic", "iqm"]
    drawn = spy(monkeypatch, compare, "_estimate")
    out = run(monkeypatch, capsys, *words, "--plot", "curves.png").out
    assert [args[1] for args, _ in drawn] == ["iqm", "iqm"] and out == run(monkeypatch, capsys, *words).out
    head, (_, _, centre, low, high) = csv.reader(out.splitlines())
    assert head[2] == "IQM eval_return_mean" and float(centre) == (440 + 480 + 500 + 500) / 4
    resampled = np.sort(np.random.default_rng(1).choice(scores, (100_000, 8)))[:, 2:6].mean(1)
    assert 0.015 < np.mean(resampled <= float(low)) < 0.04 and float(high) == 500


def test_the_plot_command_draws_the_same_groups(make_run, monkeypatch):
    for i, (seed, gamma) in enumerate([(1, 0.5), (2, 0.5), (1, 0.9)]):
        make_run(i, 0.0, seed=seed, gamma=gamma)
    drawn = spy(monkeypatch, compare, "draw")
    plot.main(sorted(Path("runs").iterdir()))
    assert [args[1].split()[-2:] for args, _ in drawn] == [["gamma=0.5", "(n=2)"], ["gamma=0.9", "(n=1)"]]
    assert Path("curves.png").exists()
