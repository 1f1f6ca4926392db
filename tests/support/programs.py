"""Other people's programs, which a developer's machine may lack. CI may not."""

import os
import shutil

import pytest


def lacks(what):
    is_ci = os.environ.get("CI", "").lower() in ("true", "1")
    (pytest.fail if is_ci else pytest.skip)(f"needs {what}")


def require(*programs):
    for program in programs:
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            lacks(program)
