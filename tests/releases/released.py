"""Running the code of a released commit, which git has."""

import subprocess
import sys
import tomllib

from tests.servers import ROOT

PACKAGES = "actors", "cache", "cluster", "configs"


def _git(*words):
    return subprocess.run(["git", "-C", ROOT, *words], check=True, capture_output=True).stdout


def in_git(commit):
    try:
        _git("cat-file", "-e", f"{commit}^{{commit}}")
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def install(commit, folder):
    """Returns that commit's `warmfront` command, which needs `folder` on its PYTHONPATH."""
    folder.mkdir()
    subprocess.run(["tar", "-xC", folder], input=_git("archive", commit, *PACKAGES), check=True)
    project = tomllib.loads(_git("show", f"{commit}:pyproject.toml").decode())["project"]
    module, function = project["scripts"]["warmfront"].split(":")
    return [sys.executable, "-P", "-c", f"from {module} import {function}; {function}()"]
