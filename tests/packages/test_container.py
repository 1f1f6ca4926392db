"""deploy/Dockerfile, built by buildah on a base from mmdebstrap, and run as its config says."""

import json
import os
import shutil
import signal
import ssl
import subprocess
import sys

import pytest

from tests.support.harness import PATIENCE, ROOT, until
from tests.support.machines import PATH, Machine
from tests.support.programs import require

pytestmark = pytest.mark.long

# Half of the root's bytes, each of which a build copies several times.
UNUSED = "usr/share/doc usr/share/nodejs usr/share/perl usr/lib/*/perl usr/lib/*/libnode* usr/lib/*/libicu*"
# pip in the build must reach the same index as pip on this host.
BASE = f"""
FROM scratch
COPY . /
COPY --from=settings pip.conf pip.crt /etc/
ENV PATH={PATH}
"""
# buildah has no option to move its cache from /var/lib/containers, so it writes to an overlay.
PRIVATE = """
mount -t tmpfs none "$0" && mkdir "$0/upper" "$0/work" &&
mount -t overlay -o "lowerdir=/var/lib,upperdir=$0/upper,workdir=$0/work" none /var/lib && exec "$@"
"""


def write_base(folder):
    asked = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    index = os.environ.get("PIP_INDEX_URL") or subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    (folder / "pip.conf").write_text("[global]\ncert = /etc/pip.crt\n" + (f"index-url = {index}\n" if index else ""))
    shutil.copy(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, folder / "pip.crt")
    (folder / "Dockerfile").write_text(BASE)
    (folder / "ignored").write_text(UNUSED.replace(" ", "\n"))


@pytest.fixture(scope="module")
def image(debian, tmp_path_factory):
    """Its files, and its config."""
    require("buildah")
    top, base = tmp_path_factory.mktemp("image"), tmp_path_factory.mktemp("base")
    (top / "private").mkdir()

    def buildah(*arguments):
        storage = ["--root", top / "storage", "--runroot", top / "run", "--storage-driver", "overlay"]
        command = ["unshare", "--mount", "sh", "-c", PRIVATE, top / "private", "buildah", *storage, *arguments]
        ran = subprocess.run(command, cwd=ROOT, env={**os.environ, "TMPDIR": str(top)}, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    build = ("build", "--isolation", "chroot", "--pull-never", "--format", "docker")
    try:
        write_base(base)
        options = ("--build-context", f"settings={base}", "--ignorefile", base / "ignored")
        buildah(*build, *options, "--file", base / "Dockerfile", "--tag", "base", debian)
        options = ("--build-arg", "BASE=localhost/base", "--output", f"type=local,dest={top}/files")
        buildah(*build, *options, "--file", "deploy/Dockerfile", "--tag", "instar", ".")
        yield top / "files", json.loads(buildah("inspect", "--type", "image", "instar"))["Docker"]["config"]
    finally:
        shutil.rmtree(top)  # pytest would keep a gigabyte for each of its last runs.


def test_it_serves_as_pid_1_and_ends_its_jobs_when_it_is_stopped(image, tmp_path):
    files, config = image
    container = Machine(files, tmp_path, init=config["Entrypoint"], env=config["Env"])
    try:
        kind, *health = config["Healthcheck"]["Test"]
        until(lambda: container.popen(" ".join(health)).wait() == 0, "the health check to pass")
        assert kind == "CMD" and container.json("status")["frontPid"] == 1
        container.run("python3 -c 'import ClusterShell, apprise, textual'")
        container.run("mkfifo /tmp/tidied")
        with open(os.open(container.root / "tmp/tidied", os.O_RDWR | os.O_NONBLOCK)) as tidied:
            container.run("""instar submit sh -c 'trap "echo yes >/tmp/tidied" TERM; echo up; sleep 600 & wait'""")
            until(lambda: container.run("instar logs 1") == "up\n")
            container.run("instar reconfigure --probation 0")
            assert container.run("instar run echo hi") == "hi\n"
            os.kill(container.pid, signal.SIGTERM)
            assert (container.process.wait(PATIENCE), tidied.readline()) == (0, "yes\n")
    finally:
        container.close()
