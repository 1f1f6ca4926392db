"""`io.instar`: who may call each method, and which of them write."""

from collections.abc import Mapping
from pathlib import Path

from instar import messages
from instar._exchange import INTERFACE
from instar._methods import METHODS
from instard.api.names import Names
from instard.rpc.calls import Handler, Interface, Method

_ABOUT_SERVICES = {
    "StartServices",
    "StopServices",
    "RestartServices",
    "ScaleService",
    "RollbackServices",
    "AbortDeploy",
    "StartSchedule",
}
_ABOUT_A_JOB = {"Cancel", "Update", "Suspend", "Resume", "VoteResume", "Hold", "Unhold", "Requeue"}
_FOR_ADMINS = {"Reconfigure", "History", "ListReleases", "Shutdown", "Drain", "Undrain", *_ABOUT_SERVICES}
_WRITE = {"Submit", "Rerun", "Release", "Prune", "Drain", "Undrain", *_ABOUT_A_JOB, *_ABOUT_SERVICES}
# Those that wait are not among them, as what was sent after such a call must not overtake it.
_ONLY_READ = {
    "Status",
    "Doctor",
    "Metrics",
    "GetJob",
    "GetUsage",
    "History",
    "ListJobs",
    "ListProcesses",
    "ListReleases",
    "ListRuns",
    "ListSchedules",
    "ListServices",
}
_TAKE_A_NAME = {"GetJob", "ListRuns", "Wait", "ListProcesses", "Signal", "Logs", *_ABOUT_A_JOB}


def interface(handlers: Mapping[str, Handler], names: Names) -> Interface:
    methods = {}
    for name, (request, _) in METHODS.items():
        handler = names.wrap(name, handlers[name]) if name in _TAKE_A_NAME else handlers[name]
        methods[name] = Method(request, handler, name in _FOR_ADMINS, name in _WRITE, name in _ONLY_READ)
    description = Path(messages.__file__).with_name("io.instar.varlink").read_text()
    return Interface(INTERFACE, description, methods)
