"""Choosing jobs by id, by a range of tasks such as 12_[3-7], and by name, user, state and label."""

from __future__ import annotations

import argparse

from instar.text import to_wire
from instarctl import values
from instarctl.output import Failure, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from instar._channel import Channel

_UNFINISHED = ("queued", "running", "suspended")  # As an array counts its tasks.


def add_selectors(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", type=to_wire, metavar="ID", help="such as 12, 12_3 or '12_[3-7]'")
    add = parser.add_argument_group("selectors, all of which must match").add_argument
    add("--name", type=to_wire, help="only jobs of this name")
    add("--user", type=to_wire, help="only this user's jobs")
    add(
        "--state",
        type=to_wire,
        action="append",
        default=[],
        metavar="STATE",
        help="only jobs in these states, such as running,queued",
    )
    add("--label", type=values.pair, action="append", default=[], metavar="K=V", help="only jobs with this label")


def filters(options: argparse.Namespace) -> dict[str, Any]:
    """Only those that were given, so that an older daemon still works."""
    states = [state for listed in options.state for state in listed.split(",")]
    given = {"name": options.name, "user": options.user, "states": states, "labels": dict(options.label)}
    return {name: value for name, value in given.items() if value not in (None, [], {})}


def list_jobs(channel: Channel, **parameters: object) -> dict[str, Any]:
    """All pages as one."""
    first = page = channel.call("ListJobs", **parameters)
    while page["next"]:
        page = channel.call("ListJobs", after=page["next"], **parameters)
        first["jobs"] += page["jobs"]
    return {**first, "next": None}


def chosen(
    channel: Channel,
    options: argparse.Namespace,
    *,
    among: tuple[str, ...] = (),
    whole_arrays: bool = False,
    is_waiting: bool = False,
    in_order: bool = False,
) -> list[str]:
    """An id that is given alone is passed on as it is. `among` has the states in which a match is of any use."""
    wanted = filters(options)
    if not wanted and not options.ids:
        raise UsageError("name the jobs by id, or with --name, --user, --state or --label")
    if not wanted and not any("[" in id for id in options.ids):
        return list(options.ids)
    states = wanted.get("states")
    controllable = None if is_waiting and (options.ids or options.user) else True
    jobs = list_jobs(channel, ids=options.ids or None, all=is_waiting, controllable=controllable, **wanted)["jobs"]
    if states and not whole_arrays:
        jobs = [each for job in jobs for each in _in_states(channel, job, states)]
    # A step goes with its job, and a service is no job to wait for.
    jobs = [job for job in jobs if options.ids or not ("." in job["id"] or job["service"])]
    jobs = [job for job in jobs if not among or any(state in among for state in _states_of(job))]
    if not jobs:
        raise Failure("no job matches" + (f" that is {' or '.join(among)}" if among else ""))
    if not in_order:  # Otherwise the end of one would start the next.
        jobs = [job for job in reversed(jobs) if job["state"] == "queued"] + [j for j in jobs if j["state"] != "queued"]
    return list(dict.fromkeys(job["id"] for job in jobs))


def _states_of(job: dict[str, Any]) -> list[str]:
    return [job["state"], *(job["array"]["counts"] if job["array"] else ())]


def _in_states(channel: Channel, job: dict[str, Any], states: list[str]) -> list[dict[str, Any]]:
    """An array stands for its tasks, but not for those in another state."""
    array = job["array"]
    if not array or all(state in states for state in array["counts"] if state in _UNFINISHED):
        return [job]
    ranges = [f"{job['id']}_[{span}]" for span in array["indices"].split(",")]
    pages = (
        list_jobs(channel, ids=ranges[first : first + 1000], states=states) for first in range(0, len(ranges), 1000)
    )
    return [task for page in pages for task in page["jobs"]]
