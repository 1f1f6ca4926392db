"""A copy of some of our modules, read once, that a bare Python can run.

The keeper and the front are started or upgraded from such a copy, never from the disk. So the code that passed its
self-check is the code that runs, and a broken package on disk cannot keep us from replacing a keeper.
"""

import contextlib
import encodings.cp437  # noqa: F401 (zipfile imports it lazily)
import hashlib
import io
import marshal
import os
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from instar import __version__
from instard import linux

_PACKAGE = Path(__file__).parent
_UNCHECKED = b"\1" + bytes(11)  # The rest of the header of a .pyc file that has no source to be compared with.


def _compiled(path: Path) -> bytes:
    """Compiling it there would cost time, and leave memory behind that each fork pays for."""
    code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    return MAGIC_NUMBER + _UNCHECKED + marshal.dumps(code)


class Archive:
    def __init__(self, patterns: Iterable[str]) -> None:
        """`patterns` match files in our package."""
        self.python = os.path.realpath(sys.executable)
        paths = [path for pattern in patterns for path in sorted(_PACKAGE.glob(pattern))]
        identity = [__version__.encode(), os.fsencode(self.python), sys.version.encode(), *map(Path.read_bytes, paths)]
        self.digest = hashlib.sha256(b"\0".join(identity)).hexdigest()[:16]
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as zipped:
            for path in paths:
                zipped.writestr(zipfile.ZipInfo(f"{path.relative_to(_PACKAGE.parent)}c"), _compiled(path))
        self._packed = zlib.compress(packed.getvalue(), 1)  # Most daemons never use it.

    @contextlib.contextmanager
    def open(self, name: str, entry: str = "") -> Iterator[int]:
        """Gives a descriptor of it, with `entry` as its main module."""
        with open(linux.memory_file(name), "w+b") as file:
            file.write(zlib.decompress(self._packed))
            with zipfile.ZipFile(file, "a") as zipped:
                zipped.writestr(zipfile.ZipInfo("__main__.py"), entry)
            file.flush()
            yield file.fileno()
