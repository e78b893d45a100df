"""What an install would hold."""

import tomllib

from tests.kit import ROOT


def test_the_listed_packages_are_the_folders_that_have_code():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT).parts for path in ROOT.glob("harness/**/*.py")}
    others = {"harness.conf", "hydra_plugins.harness_launcher"}
    assert set(listed) - others == set(map(".".join, folders))
