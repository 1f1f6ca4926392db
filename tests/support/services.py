"""Writing a service's config, deploying it, and looking at the result."""

import json

from tests.support.harness import PATIENCE

SLEEP = "exec sleep 600"


def service(name, script=SLEEP, **keys):
    keys = {"command": ["sh", "-c", script], "cwd": ".", "settle": "0", "ready_timeout": f"{PATIENCE}s", **keys}
    return f"[services.{name}]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in keys.items())


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value)


def deploy(node, *services, status=0):
    node.configure("".join(services))
    result = node.cli("reconfigure", status=status)
    return result.stdout + result.stderr


def look(node, name):
    return node.client.list_services(name)[0]


def pids(node, name):
    return [instance.pid for instance in look(node, name).instances]


def lines(node, name):
    return (node.dir / name).read_text().split() if (node.dir / name).exists() else []
