"""After `systemctl reboot`, with the unit enabled."""

from system import client, keepers, run, scopes

from harness import until


def test_it_starts_with_its_controllers_and_one_keeper():
    assert run("systemctl is-active instar").stdout == "active\n"
    status = client.status()
    assert {"cpu", "cpuset", "io", "memory", "pids"} <= set(status.cgroup.controllers)
    assert (keepers(), len(scopes())) == ([str(status.keeper_pid)], 1)


def test_work_that_was_running_is_lost_and_the_queue_goes_on():
    jobs = {job.name: client.wait(job.id) for job in client.list_jobs(all=True).jobs if not job.service}
    assert (jobs["running"].state, jobs["queued"].state) == ("lost", "succeeded")
    assert "the machine restarted" in jobs["running"].reason


def test_services_start_again():
    until(lambda: client.list_services("greeter")[0].ready)
