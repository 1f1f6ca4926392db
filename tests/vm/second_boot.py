"""After `systemctl reboot`, with the unit enabled."""

from tests.support.harness import until
from tests.support.system import SAVED, client, keepers, run, scopes, shown, the_scope


def test_it_starts_with_its_controllers_and_one_keeper():
    assert run("systemctl is-active instar").stdout == "active\n"
    status = client.status()
    assert {"cpu", "cpuset", "io", "memory", "pids"} <= set(status.cgroup.controllers)
    assert (keepers(), len(scopes())) == ([str(status.keeper_pid)], 1)


def test_work_that_was_running_is_lost_and_the_queue_goes_on():
    jobs = {job.name: client.wait(job.id) for job in client.list_jobs(all=True).jobs if not job.service}
    assert (jobs["running"].state, jobs["queued"].state) == ("lost", "succeeded")
    assert "the machine restarted" in jobs["running"].reason


def test_jobs_saved_their_work_before_remote_file_systems_went_even_if_frozen():
    names = ("saver", "frozen", "frozen-child")
    assert {path.name: path.read_text() for path in SAVED.iterdir()} == dict.fromkeys(names, "saved\n")
    assert {job.state for job in client.list_jobs(all=True).jobs if job.name in names} == {"lost"}


def test_a_new_scope_covers_the_longest_grace_from_its_start():
    assert shown(the_scope(), "TimeoutStopUSec") == "5min 10s"
    assert "40-shutdown.conf" not in shown(the_scope(), "DropInPaths")


def test_services_start_again():
    until(lambda: client.list_services("greeter")[0].ready)
