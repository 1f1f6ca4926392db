"""The Python packages that the Debian package carries, and their licences."""

import io
import platform
import shutil
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_GLIBC_MINORS = range(17, 29)  # The package depends on the last.
_LICENCE_NAMES = ("LICEN", "COPYING", "NOTICE", "AUTHORS")


class BuildError(Exception):
    pass


def run(*command: str | Path, what: str, cwd: Path | None = None) -> str:
    try:
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"cannot {what}: {command[0]}: {error.strerror}") from None
    if result.returncode:
        raise BuildError(f"cannot {what}:\n{(result.stderr or result.stdout).strip()}")
    return result.stdout


def install_instar(source: Path, site: Path) -> Distribution:
    """Unzipped, as pip would record the path of the wheel."""
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, what="build the wheel", cwd=source)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            wheel.extractall(site)
    return next(iter(distributions(path=[str(site)])))


def install_libraries(instar: Distribution, extras: Iterable[str], python: str, pins: Path, site: Path) -> None:
    """pip would judge each requirement's marker by the Python that runs it, so we follow the requirements ourselves."""
    pinned = {canonicalize_name(each.name): each for each in _applicable(pins.read_text().splitlines(), python, [""])}
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    pip += ["--disable-pip-version-check", "--python-version", python, "--target", str(site)]
    tags = ["2014", *(f"_2_{minor}" for minor in _GLIBC_MINORS)]
    pip += [f"--platform=manylinux{tag}_{platform.machine()}" for tag in tags]
    wanted = list(_applicable(instar.requires or (), python, ["", *extras]))
    followed: set[Requirement] = set()
    while wanted:
        names = {canonicalize_name(each.name) for each in wanted} - _installed(site).keys()
        if unpinned := names - pinned.keys():
            raise BuildError(f"{pins.name} has no version of {min(unpinned)} for Python {python}; run `make lock`")
        if names:
            versions = [f"{name}{pinned[name].specifier}" for name in sorted(names)]
            run(*pip, *versions, what=f"get the libraries for Python {python}")
        followed.update(wanted)
        installed = _installed(site)
        needs = [(installed[canonicalize_name(each.name)].requires or (), ["", *each.extras]) for each in wanted]
        wanted = [each for lines, extra in needs for each in _applicable(lines, python, extra) if each not in followed]
    _trim(site)


def _installed(site: Path) -> dict[str, Distribution]:
    found = map(Distribution.at, sorted(site.glob("*.dist-info")))
    return {canonicalize_name(each.name): each for each in found}


def _applicable(lines: Iterable[str], python: str, extras: list[str]) -> Iterator[Requirement]:
    target = {"python_version": python, "python_full_version": f"{python}.0"}
    for requirement in map(Requirement, lines):
        marker = requirement.marker
        if not marker or any(marker.evaluate({**target, "extra": extra}) for extra in extras):
            yield requirement


def _trim(site: Path) -> None:
    """The libraries' commands, manuals and tests go, and the system's certificates take the place of certifi's."""
    for folder in (site / "bin", site / "share", site / "etc", *site.glob("trio/**/_tests")):
        shutil.rmtree(folder, ignore_errors=True)
    if (certificates := site / "certifi/cacert.pem").exists():
        certificates.unlink()
        certificates.symlink_to("/etc/ssl/certs/ca-certificates.crt")


def copyright_text(source: Path, site: Path) -> str:
    text = io.StringIO()
    text.write(f"instar\n\n{textwrap.indent((source / 'LICENSE').read_text(), '  ')}\n")
    text.write("These libraries are in /usr/lib/instar/unpacked/site, each under its own licence.\n")
    text.write("Debian has the GNU and Apache licences in /usr/share/common-licenses.\n")
    for name, library in _installed(site).items():
        if name == "instar":
            continue
        files = [each for each in library.files or () if each.parts[0].endswith(".dist-info")]
        licences = [each for each in files if "licenses" in each.parts or each.name.upper().startswith(_LICENCE_NAMES)]
        if not licences:
            raise BuildError(f"the wheel of {name} has no licence file, so it cannot be passed on; pin another version")
        text.write(f"\n{'=' * 78}\n{name} {library.version}\n")
        for licence in licences:
            text.write(f"\n{licence.name}:\n\n{textwrap.indent(licence.read_text(), '  ')}")
    return text.getvalue()
