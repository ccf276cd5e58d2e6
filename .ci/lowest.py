"""Prints the dependencies in pyproject.toml, extras included, each pinned to the lowest version that it allows."""

import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for requirement in group:
            versions, separator, marker = requirement.partition(";")
            if not versions.startswith(project["name"]):
                print(versions.replace(">=", "==") + separator + marker)
