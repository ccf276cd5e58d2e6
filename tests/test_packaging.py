import os
import shutil
import subprocess
import tarfile

from helpers import ENVIRON, python

from recurrent_rl.audit.lab import ROOT, SCRIPTS


def test_an_installed_wheel_runs_outside_the_checkout(tmp_path):
    (tmp_path / "source").mkdir()
    for name in ["pyproject.toml", "README.md", "LICENSE", *(f"{script}.py" for script in SCRIPTS)]:
        shutil.copy(ROOT / name, "source")
    shutil.copytree(ROOT / "recurrent_rl", "source/recurrent_rl")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", "site"]
    installed = python("-m", "pip", "install", *options, "./source")
    assert installed.returncode == 0, installed.stderr
    tools = [f"recurrent-rl-{name}" for name in ("audit", "compare", "export", "probe")]
    assert sorted(os.listdir("site/bin")) == sorted(SCRIPTS + tools)

    def run(command, *words):
        paths = os.pathsep.join([str(tmp_path / "site"), str(tmp_path / "missing")])
        result = subprocess.run(
            [f"site/bin/{command}", *words], env=ENVIRON | {"PYTHONPATH": paths}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    shutil.copy(ROOT / "examples" / "cue.py", "my_module.py")
    assert "greedy return" in run(
        "ppo_lstm", "--env-id", "my_module:Cue-v0", "--total-timesteps", "100", "--eval-episodes", "1"
    )
    assert "| ppo_lstm | 1 |" in run("recurrent-rl-compare", "runs")

    # The audit, in a repository with a fork of the same name, its own pytest settings, and none of our other packages.
    (tmp_path / "missing").mkdir()
    for name in ("missing/matplotlib.py", "missing/yaml.py", "missing/scipy.py", "conftest.py"):
        (tmp_path / name).write_text("raise ImportError")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    shutil.copy(ROOT / "ppo_lstm.py", "ppo_lstm.py")
    report = run("recurrent-rl-audit", "ppo_lstm.py", "-k", "bootstrapped or rate_follows")
    assert "audit: 2 passed, 0 failed, 0 not run" in report and str(tmp_path / "ppo_lstm.py") in report


def test_the_source_distribution_has_both_sizes(tmp_path):
    wanted = [f"{folder}{script}.py" for folder in ("", "short/") for script in SCRIPTS]
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "tests", "runs", "docs", "benchmarks"))
    built = python("-c", "from setuptools.build_meta import build_sdist; build_sdist('..')", cwd="source")
    assert built.returncode == 0, built.stderr
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        assert set(wanted) <= {name.partition("/")[2] for name in archive.getnames()}
