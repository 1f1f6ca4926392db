"""Builds the Debian package. deploy/debian/common.sh says how it upgrades."""

import argparse
import email.utils
import gzip
import hashlib
import os
import re
import shutil
import string
import sys
import tempfile
import time
from importlib.metadata import Distribution
from pathlib import Path

from deb_libraries import BuildError, copyright_text, install_instar, install_libraries, run

SOURCE = Path(__file__).resolve().parents[1]
DEBIAN = SOURCE / "deploy/debian"
MAINTAINER = "The instar authors <instar@packages.invalid>"
UNPACKED = "usr/lib/instar/unpacked"
DOC = "usr/share/doc/instar"
_COMPRESSIONS = {"xz": ["-Zxz"], "gzip": ["-Zgzip", "-z1"], "none": ["-Znone"]}
_LAUNCHER = """\
#!/usr/lib/instar/current/bin/python -P
import sys

from {module} import {function}

sys.exit({function}())
"""
# What each command is for, and the module and arguments that print its help.
_MANUALS = {
    "instar": ("run and watch jobs and services", ("instarctl", "--help")),
    "instard": ("the instar daemon", ("instard", "--help")),
    "instar-slurm": ("Slurm's commands on instar", ("instarctl", "slurm", "--help")),
}


class Package:
    def __init__(self, root: Path, python: str) -> None:
        self.root, self.python = root, python
        self.site = root / UNPACKED / "site"

    def write(self, name: str, content: str, mode: int = 0o644) -> None:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content.encode(), mtime=0) if name.endswith(".gz") else content.encode())
        path.chmod(mode)

    def add_environment(self, instar: Distribution) -> None:
        """A virtual environment that postinst completes, and the commands that run the one in use."""
        self.write(f"{UNPACKED}/pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
        (self.root / UNPACKED / f"lib/python{self.python}/site-packages").mkdir(parents=True)
        (self.root / UNPACKED / "bin").mkdir()
        # Absolute, as the builds that are made of this lie deeper.
        (self.root / UNPACKED / "bin/python").symlink_to(f"/usr/bin/python{self.python}")
        shutil.copyfile(DEBIAN / "_instar_build.py", self.site / "_instar_build.py")
        self.write("usr/lib/python3/dist-packages/instar.py", (DEBIAN / "instar_loader.py").read_text())
        for point in instar.entry_points.select(group="console_scripts"):
            self.write(f"usr/bin/{point.name}", _LAUNCHER.format(module=point.module, function=point.attr), 0o755)

    def add_service(self) -> None:
        for name, kind, folder in (("", "system", "/usr/local/bin/"), ("user", "user", "%h/.local/bin/")):
            unit = (SOURCE / "deploy" / name / "instar.service").read_text()
            self.write(f"usr/lib/systemd/{kind}/instar.service", unit.replace(folder, "/usr/bin/"))
        for folder in ("etc/instar", UNPACKED):  # By the second copy postinst knows whether the first was edited.
            self.write(f"{folder}/instar.toml", (SOURCE / "deploy/instar.toml").read_text())
        (self.root / "etc/instar/conf.d").mkdir()
        self.write("DEBIAN/conffiles", "/etc/instar/instar.toml\n")

    def add_completions(self) -> None:
        bash, zsh, fish = (_output("instarctl", "completion", shell) for shell in ("bash", "zsh", "fish"))
        self.write("usr/share/bash-completion/completions/instar", bash)
        # zsh runs this file as the function, so the first Tab defines the real one and must call it too.
        self.write("usr/share/zsh/vendor-completions/_instar", f'#compdef instar\n{zsh}_instar "$@"\n')
        self.write("usr/share/fish/vendor_completions.d/instar.fish", fish)

    def add_documents(self, version: str, maintainer: str, when: int) -> None:
        self.write(f"{DOC}/copyright", copyright_text(SOURCE, self.site))
        entry = f"instar ({version}) unstable; urgency=medium\n\n  * Built from source for Python {self.python}.\n\n"
        entry += f" -- {maintainer}  {email.utils.formatdate(when).replace('-0000', '+0000')}\n"
        self.write(f"{DOC}/changelog{'.Debian' if '-' in version else ''}.gz", entry)
        shutil.copyfile(SOURCE / "README.md", self.root / DOC / "README.md")
        shutil.copytree(SOURCE / "docs", self.root / DOC / "docs")
        for path in (*SOURCE.glob("deploy/alerts.yml"), *SOURCE.glob("deploy/grafana*.json")):
            self.write(f"{DOC}/deploy/{path.name}", path.read_text())
        for name, (summary, command) in _MANUALS.items():
            self.write(f"usr/share/man/man1/{name}.1.gz", _manual_page(name, summary, _output(*command), when))
        self.write("usr/share/lintian/overrides/instar", (DEBIAN / "lintian-overrides").read_text())

    def add_control(self, version: str, maintainer: str, architecture: str) -> None:
        files = sorted(path for path in (self.root / "usr").rglob("*") if path.is_file() and not path.is_symlink())
        sums = (f"{hashlib.md5(path.read_bytes()).hexdigest()}  {path.relative_to(self.root)}\n" for path in files)
        self.write("DEBIAN/md5sums", "".join(sums))
        size = sum(path.stat().st_size // 1024 + 1 for path in files)
        fields = {"version": version, "maintainer": maintainer, "architecture": architecture, "python": self.python}
        self.write("DEBIAN/control", string.Template((DEBIAN / "control").read_text()).substitute(fields, size=size))
        for name in ("preinst", "postinst", "prerm", "postrm"):
            parts = "#!/bin/sh", (DEBIAN / "common.sh").read_text(), (DEBIAN / name).read_text()
            self.write(f"DEBIAN/{name}", "\n".join(parts), 0o755)

    def set_modes(self) -> None:
        """Whatever the checkout's and the wheels' modes are."""
        for top in (self.site, self.root / DOC):
            for path in top.rglob("*"):
                if not path.is_symlink():
                    path.chmod(0o755 if path.is_dir() else 0o644)


def _output(module: str, *arguments: str) -> str:
    return run(sys.executable, "-P", "-m", module, *arguments, what=f"run {module} {' '.join(arguments)}")


def _manual_page(name: str, summary: str, usage: str, when: int) -> str:
    lines = ("\\&" + line.replace("\\", "\\e").replace("-", "\\-") for line in usage.splitlines())
    title = f'.TH {name.upper()} 1 {time.strftime("%Y-%m-%d", time.gmtime(when))} "instar"'
    head = [title, ".SH NAME", f"{name} \\- {summary}", ".SH DESCRIPTION", ".nf"]
    return "\n".join([*head, *lines, ".fi", ".SH SEE ALSO", f"The manual is in /{DOC}/docs.", ""])


def _python_version(text: str) -> str:
    if not (match := re.fullmatch(r"3\.(\d+)", text)) or int(match[1]) < 11:
        raise argparse.ArgumentTypeError(f"{text!r} is not a Python from 3.11 on; write it as 3.13")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Build instar's Debian package, and print its path.")
    add = parser.add_argument
    add("--python", type=_python_version, metavar="3.N", help="the target's; default: that of /usr/bin/python3")
    add("--extras", metavar="A,B", help="the extras to carry, or `none`; default: all")
    add("--version", help="default: instar's, then the time of the build and the Python")
    add("--maintainer", default=MAINTAINER, metavar="'NAME <ADDRESS>'")
    add("--output", type=Path, default=SOURCE / "dist", metavar="DIR", help="default: dist")
    add("--compression", choices=_COMPRESSIONS, default="xz", help="default: xz; the others are quicker")
    return parser


def _chosen_extras(asked: str | None, instar: Distribution) -> list[str]:
    known: list[str] = instar.metadata.get_all("Provides-Extra") or []
    if asked is None:
        return known
    chosen = [] if asked == "none" else asked.replace(",", " ").split()
    if unknown := set(chosen) - set(known):
        raise BuildError(f"there is no extra {min(unknown)!r}; choose from {', '.join(known)}, or none")
    return chosen


def build(options: argparse.Namespace, root: Path) -> Path:
    architecture = run("dpkg", "--print-architecture", what="build a Debian package without dpkg").strip()
    if options.version:
        run("dpkg", "--validate-version", options.version, what=f"use {options.version!r} as the version")
    if not (python := options.python):
        found = run("/usr/bin/python3", "-c", "import sys; print(*sys.version_info[:2], sep='.')", what="find Python")
        python = _python_version(found.strip())
    package, when = Package(root, python), int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())
    instar = install_instar(SOURCE, package.site)
    # With the time in it, apt takes each build for newer than the one before.
    version = options.version or f"{instar.version}-{time.strftime('%Y%m%d.%H%M%S', time.gmtime(when))}+py{python}"
    extras = _chosen_extras(options.extras, instar)
    install_libraries(instar, extras, python, SOURCE / "requirements-dev.txt", package.site)
    package.add_environment(instar)
    package.add_service()
    package.add_completions()
    package.add_documents(version, options.maintainer, when)
    package.set_modes()
    package.add_control(version, options.maintainer, architecture)
    options.output.mkdir(parents=True, exist_ok=True)
    path: Path = options.output / f"instar_{version.rpartition(':')[2]}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", *_COMPRESSIONS[options.compression], "--build", root, path, what="pack it")
    return path


def main() -> int:
    options = _parser().parse_args()
    os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory(prefix="instar-deb-") as folder:
            print(build(options, Path(folder, "root")))
    except (BuildError, argparse.ArgumentTypeError) as error:
        print(f"make_deb: {error}", file=sys.stderr)
    except OSError as error:
        print(f"make_deb: cannot use {error.filename}: {error.strerror}", file=sys.stderr)
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
