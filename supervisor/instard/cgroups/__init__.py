"""Cgroup backends. `setup` makes this package a plugin like any other."""

from instard.cgroups.none import NoBackend
from instard.cgroups.v1 import V1Backend
from instard.cgroups.v2 import V2Backend
from instard.plugin import Context


def setup(context: Context) -> None:
    context.add_cgroup_backend("v2", V2Backend())
    context.add_cgroup_backend("v1", V1Backend())
    context.add_cgroup_backend("none", NoBackend())
