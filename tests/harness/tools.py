"""Programs from outside Python that CI installs."""

import os
import shutil

import pytest


def ci_tool(name):
    """Returns the program's path. Without it the test is skipped, except in CI, where it fails."""
    return shutil.which(name) or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
