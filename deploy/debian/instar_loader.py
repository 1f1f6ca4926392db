"""Installed as instar.py, so that the system's Python can import the client from the build in use.

The build's libraries come last on the path, and only for a program that imports instar.
"""

import importlib
import importlib.util
import os
import sys

_build = os.path.realpath("/usr/lib/instar/current")
if not os.path.isdir(f"{_build}/lib/python{sys.version_info.major}.{sys.version_info.minor}"):
    raise ImportError("no build of instar for this Python is installed; use /usr/lib/instar/current/bin/python")
sys.path.append(f"{_build}/site")
importlib.import_module("_instar_build")

_spec = importlib.util.spec_from_file_location(__name__, f"{_build}/site/instar/__init__.py")
assert _spec and _spec.loader
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
