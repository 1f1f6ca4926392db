"""From `[plugins.NAME]` to what the plugin offers."""

import hashlib
import importlib
import importlib.util
import inspect
import linecache
import os
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path

from instard import cgroups
from instard.config.changes import Settings, setting
from instard.config.load import Document
from instard.config.model import Config
from instard.config.sources import Sources
from instard.errors import LoadError
from instard.gpus.stock import check_listed
from instard.metrics.registry import Registry
from instard.plugin import Context, SetupError
from instard.plugins.context import Offer, PluginContext
from instard.trust import require_trusted

ENTRY_POINT_GROUP = "instar.plugins"


class _NotAPlugin(Exception):
    pass


def load_plugins(
    config: Config, document: Document, sources: Sources, state_dir: str, registry: Registry
) -> tuple[list[Offer], Settings]:
    """Our own backends come first. The settings identify each plugin's code."""
    offers = [Offer("instar", Path(state_dir))]
    cgroups.setup(PluginContext(offers[0], {}, "/", registry))
    try:
        check_listed(config.gpus.devices or ())
    except ValueError as error:
        raise document.error(("gpus", "devices"), str(error)) from None
    settings: Settings = {}
    for name, plugin in config.plugins.items():
        offer, where = Offer(name, Path(state_dir, "plugins", name)), ("plugins", name, "use")
        try:
            setup, code = _find(name, plugin.use, sources)
            context: Context = PluginContext(offer, plugin.options, document.folder_of(where), registry, sources.stored)
            setup(context)
        except LoadError:
            raise
        except _NotAPlugin as error:
            raise LoadError("plugin", str(document.error(where, str(error)))) from None
        except SetupError as error:
            raise LoadError("plugin", str(document.error(where[:2], str(error)))) from None
        except BaseException as error:  # A plugin's sys.exit() too.
            raise LoadError("plugin", f"plugin {name} failed to load:\n{format_error(error)}") from None
        offer.sealed = True
        _refuse_overlap(offer, offers)
        offers.append(offer)
        digest = hashlib.sha256(code).hexdigest()
        settings[f"plugins.{name}.code"] = setting(digest[:8], digest)
    return offers, settings


def format_error(error: BaseException) -> str:
    """The traceback from the plugin's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("instard."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).encode(errors="backslashreplace").decode()


def _find(name: str, use: str, sources: Sources) -> tuple[Callable[[Context], None], bytes]:
    if os.path.isabs(use):
        target, code = _run_file(name, use, sources)
    else:
        target, code = _import(use)
    setup = getattr(target, "setup", None) if isinstance(target, types.ModuleType) else target
    if not callable(setup) or inspect.iscoroutinefunction(setup):
        raise _NotAPlugin(f"{use} needs a plain function: def setup(context)")
    return setup, code


def _run_file(name: str, path: str, sources: Sources) -> tuple[object, bytes]:
    """From the stored text, so that a restart after a crash never meets a half-made edit."""
    try:
        code = sources.read(path)
    except OSError as error:
        raise _NotAPlugin(f"cannot read {path}: {error.strerror}") from None
    module = sys.modules[f"instar_plugin_{name}"] = types.ModuleType(f"instar_plugin_{name}")
    module.__file__ = path
    compiled = compile(code, path, "exec", dont_inherit=True)
    linecache.cache[path] = (len(code), None, importlib.util.decode_source(code).splitlines(True), path)
    exec(compiled, module.__dict__)
    return module, code


def _import(use: str) -> tuple[object, bytes]:
    from importlib.metadata import entry_points  # Large, and needed during the load alone.

    points = list(entry_points(group=ENTRY_POINT_GROUP, name=use))
    parts = (points[0].module if points else use).split(".")
    code = bytearray(points[0].dist.version.encode() if points and points[0].dist else b"")
    for depth in range(1, len(parts) + 1):  # Each package is checked before finding the next runs it.
        dotted = ".".join(parts[:depth])
        is_findable = all(parts) and (
            depth == 1 or hasattr(importlib.import_module(dotted.rpartition(".")[0]), "__path__")
        )
        if not is_findable or (spec := importlib.util.find_spec(dotted)) is None:
            hint = f'for a file, write "./{use}.py"'
            raise _NotAPlugin(f"{use} is neither an entry point nor a module of {sys.executable}; {hint}")
        folders = spec.submodule_search_locations or ()
        files = [spec.origin] if spec.origin and spec.has_location else []
        if depth == len(parts):
            files += sorted(str(file) for folder in folders for file in Path(folder).rglob("*.py"))
        for path in (*folders, *files):
            require_trusted(path)
        code += b"".join(Path(file).read_bytes() for file in files if os.path.isfile(file))
    return points[0].load() if points else importlib.import_module(use), bytes(code)


def _refuse_overlap(offer: Offer, earlier: list[Offer]) -> None:
    for other in earlier:
        shared = offer.methods.keys() & other.methods.keys() | offer.listeners.keys() & other.listeners.keys()
        for name in shared | offer.backends.keys() & other.backends.keys() | offer.gpus.keys() & other.gpus.keys():
            raise LoadError("plugin", f"plugins {other.name} and {offer.name} both register {name}")
