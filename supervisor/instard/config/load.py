"""From files to one tree of settings, remembering where each came from."""

import os
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from instar._files import decode_text
from instard.config.lines import KeyPath, dotted, line_of
from instard.config.sources import Sources
from instard.errors import LoadError

MAX_FILES = 1000
MAX_INCLUDE_DEPTH = 8
MAX_NESTING = 32


class Document:
    """A file and what it includes, merged. A later file overrides values, and adds to tables and [[lists]]."""

    def __init__(self, sources: Sources) -> None:
        self.tree: dict[str, Any] = {}
        self._sources = sources
        self._texts: dict[str, str] = {}
        self._origins: dict[KeyPath, tuple[str, KeyPath]] = {(): (sources.root, ())}
        try:
            self._add(sources.root, ())
        except OSError as error:
            # A dangling link is a config that has gone missing, not the choice to have none.
            absent = isinstance(error, FileNotFoundError) and (sources.stored or not os.path.islink(sources.root))
            if sources.root_required or not absent:
                raise LoadError("config", f"cannot read {sources.root}: {error.strerror}") from None

    def error(self, path: KeyPath, problem: str) -> LoadError:
        return self._error_in(*self._origin(path), problem)

    def folder_of(self, path: KeyPath) -> str:
        return os.path.dirname(self._origin(path)[0])

    def _origin(self, path: KeyPath) -> tuple[str, KeyPath]:
        length = next(length for length in range(len(path), -1, -1) if path[:length] in self._origins)
        file, local = self._origins[path[:length]]
        return file, local + path[length:]

    def _error_in(self, file: str, path: KeyPath, problem: str) -> LoadError:
        line = line_of(self._texts.get(file, ""), path)
        return LoadError("config", f"{file}, line {line}: {dotted(path)}: {problem}")

    def _add(self, file: str, parents: tuple[str, ...]) -> None:
        tree = self._parse(file)
        patterns = tree.pop("include", [])
        self._merge(self.tree, tree, (), file)
        if not isinstance(patterns, list) or not all(isinstance(p, str) and "\0" not in p for p in patterns):
            raise self._error_in(file, ("include",), 'expected a list of paths, such as ["conf.d/*.toml"]')
        for pattern in patterns:
            for included in self._sources.expand(os.path.dirname(file), pattern):
                if included in self._texts:
                    continue  # A file is read once, so "*.toml" may match the file that includes it.
                if len(parents) >= MAX_INCLUDE_DEPTH or len(self._texts) >= MAX_FILES:
                    limits = f"includes go at most {MAX_INCLUDE_DEPTH} deep, to at most {MAX_FILES} files"
                    raise self._error_in(file, ("include",), limits)
                try:
                    self._add(included, (*parents, file))
                except OSError as error:
                    problem = f"cannot read {included}: {error.strerror}"
                    raise self._error_in(file, ("include",), problem) from None

    def _parse(self, file: str) -> dict[str, Any]:
        try:
            text = self._texts[file] = decode_text(self._sources.read(file))
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise LoadError("config", f"{file}, line {line}: this is not UTF-8; save the file as UTF-8") from None
        too_deep = LoadError("config", f"{file}: values are nested more than {MAX_NESTING} deep")
        if re.search(rf"^[ \t\[]*(?:[\w\"'-]+[ \t]*\.[ \t]*){{{MAX_NESTING}}}", text, re.MULTILINE):
            raise too_deep  # tomllib takes quadratic time over such a key.
        try:
            tree = tomllib.loads(text)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            problem, _, place = str(error).partition(" (at ")
            found = re.match(r"line (\d+)", place)
            line = int(found[1]) if found else text.rstrip().count("\n") + 1
            raise LoadError("config", f"{file}, line {line}: not valid TOML: {problem}") from None
        if any(len(path) > MAX_NESTING for path, _ in leaves(tree)):
            raise too_deep
        return tree

    def _merge(self, target: dict[str, Any], source: dict[str, Any], path: KeyPath, file: str) -> None:
        for key, value in source.items():
            here = (*path, key)
            before = target.get(key)
            if isinstance(value, dict):
                if not isinstance(before, dict):
                    target[key] = {}
                    self._origins[here] = (file, here)
                self._merge(target[key], value, here, file)
            elif is_table_list(before) and is_table_list(value):
                for index, item in enumerate(value):
                    self._origins[*here, len(target[key])] = (file, (*here, index))
                    target[key].append(item)
            else:
                target[key] = value
                self._origins[here] = (file, here)


def is_table_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def leaves(tree: dict[str, Any]) -> Iterator[tuple[KeyPath, object]]:
    pending: list[tuple[KeyPath, object]] = [((), tree)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += (((*path, key), item) for key, item in value.items())
        elif isinstance(value, list):
            pending += (((*path, index), item) for index, item in enumerate(value))
        else:
            yield path, value
