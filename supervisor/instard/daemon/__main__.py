"""Started by the front or by the previous generation, with one JSON argument."""

from instard.daemon.boot import before_imports

boot = before_imports()

from instard.daemon.main import main  # noqa: E402

main(boot)
