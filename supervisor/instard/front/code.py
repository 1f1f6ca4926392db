"""The code that the front runs once it has started: all of this folder that needs no command line."""

from contextlib import AbstractContextManager

from instar import __version__
from instard.archive import Archive

_MODULES = (
    "__init__",
    "linux",
    "stderr",
    *(f"front/{name}" for name in ("__init__", "files", "life", "signals", "watch")),
)


class FrontCode(Archive):
    def __init__(self) -> None:
        super().__init__(f"{module}.py" for module in _MODULES)
        self.identity = f"{__version__}+{self.digest}"

    def archive(self) -> AbstractContextManager[int]:
        return self.open("instar-front")
