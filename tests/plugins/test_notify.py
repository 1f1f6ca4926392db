"""The plugin `notify`, against real HTTP and SMTP servers."""

import contextlib
import json
import socket

import pytest

from tests.support.harness import PATIENCE, Node, free_port, until
from tests.support.inboxes import SECRET, Mailbox, Webhook
from tests.support.services import deploy, look, service, toml

pytestmark = pytest.mark.long


@pytest.fixture
def webhook():
    with contextlib.closing(Webhook()) as inbox:
        yield inbox


@pytest.fixture
def other():
    with contextlib.closing(Webhook()) as inbox:
        yield inbox


@pytest.fixture
def mailbox():
    with contextlib.closing(Mailbox()) as inbox:
        yield inbox


def notify(*urls, **users):
    table = "".join(f"{json.dumps(name)} = {toml(each)}\n" for name, each in users.items())
    return (
        f'[plugins.notify]\nuse = "notify"\noptions.urls = {toml(list(urls))}\n[plugins.notify.options.users]\n{table}'
    )


def start(idle, *config):
    idle.configure("".join(config))
    return idle.start()


def tries(node, result):
    return node.metric("plugin_notify_messages_total", result=result)


def test_admins_are_told_of_each_kind_of_trouble_and_of_nothing_else(idle, webhook):
    plugin, once = notify(webhook.url), service("once", "true", ready="exit")
    schedules = "".join(
        f'[schedules.{name}]\ncron = "0 0 29 2 *"\ncommand = ["{name}"]\n' for name in ("true", "false")
    )
    node = start(idle, plugin, schedules)
    node.finished("exit 1")
    node.client.wait(node.client.start_schedule("true"))
    failed = node.client.start_schedule("false")

    frail = service("frail", "until [ -e die ]; do sleep 0.05; done; exit 3", max_restarts=0, cwd=str(node.dir))
    deploy(node, plugin, schedules, once, frail, service("web"))
    probe = {"command": ["sh", "-c", "echo private answer; exit 1"]}
    bad = service("web", "echo private words; exec sleep 600", ready=probe, ready_timeout="2s")
    deploy(node, plugin, schedules, once, frail, bad, status=1)
    deploy(node, plugin, schedules, once, frail, service("web", "exec sleep 601"))
    node.cli("rollback", "web")
    node.write("die", "")
    until(lambda: look(node, "frail").state == "failed")
    node.cli("drain", "--reason", "new driver")
    node.cli("undrain")

    webhook.expect("new driver")
    told = sorted(line.split(" ", 3)[3] for line in webhook.text().splitlines())
    starts = ("a reconfigure by ", "release ", "schedule false failed: job ")
    for line, words in zip(
        told,
        (*starts, "service frail gave up: instance ", "the deploy of web rolled back: ", "the node is drained by "),
        strict=True,
    ):
        assert line.startswith(words)
    assert "of web was taken back" in told[1] and f"job {failed} failed" in told[2]
    assert "private" not in webhook.text()
    assert all(each["title"].startswith(f"{socket.gethostname()}: ") for each in webhook.messages)
    assert [each.node.what for each in events(node) if each.type == "node"] == ["drained", "undrained"]


def events(node):
    last = node.status().cursor
    for event in node.client.events(cursor=0):
        yield event
        if event.cursor >= last:
            return


def test_an_owner_gets_one_mail_for_an_array_and_one_for_a_job_that_is_retried(idle, webhook, mailbox, ordinary_user):
    access = f'[access]\nusers = ["{ordinary_user.name}"]\n'
    node = start(idle, notify(webhook.url, **{"*": [mailbox.url("{user}@example.org") + "&format=html"]}), access)
    name = "<b>x</b>\nBcc: a@b"
    words = ("submit", "--notify", "--cwd", "/", "--name", name, "--array", "0-4", "--", "sh", "-c")
    array = ordinary_user.run("instar", *words, "exit $((INSTAR_ARRAY_INDEX == 3))", env=node.env).stdout.strip()
    mail = mailbox.expect("4 succeeded, 1 failed")
    assert mail["to"] == [f"{ordinary_user.name}@example.org"] and "Bcc" not in mail["mail"]
    assert f"array {array} (<b>x</b>\\nBcc: a@\u2060b) failed" in mail["title"]
    assert mail["mail"].get_body().get_content_type() == "text/html" and "<b>" not in mail["message"]

    job = node.submit("--notify", "--retries", "1", "--", "sh", "-c", "test $INSTAR_RUN = 2")
    assert f"job {job} (sh) succeeded" in mailbox.expect("run 2")["title"]
    assert "notify" in node.cli("show", job).stdout
    assert len(mailbox.messages) == 2 and not webhook.arrived


def test_a_dead_url_holds_up_nothing_and_later_gets_the_storm_as_one_message(idle, webhook, other):
    webhook.gate.clear()
    node = start(idle, notify(webhook.url, other.url, f"json://127.0.0.1:{free_port()}/{SECRET}"))
    node.cli("drain")
    node.cli("undrain")
    until(lambda: webhook.arrived)
    for id in [node.sh(f"exit {number % 2}", notify=True) for number in range(60)]:
        node.client.wait(id)
    node.roll_back()
    other.expect("rolled back")

    webhook.gate.set()
    storm = webhook.expect("rolled back")
    assert storm["title"].endswith(": 1 reconfigure rolled back, 30 jobs did not succeed, 30 jobs succeeded")
    assert storm["type"] == "failure" and "and 20 more jobs succeeded" in storm["message"]
    assert webhook.arrived == 2 and "urls[2]: the connection was refused" in node.log()


def restart(node):
    node.client.shutdown()
    node.front.wait(PATIENCE)
    node.start()


def reconfigure(node):
    node.client.reconfigure()


@pytest.mark.parametrize("disturb", [reconfigure, Node.roll_back, Node.kill_daemon, restart])
def test_no_message_is_lost_or_repeated_whether_it_is_being_sent_or_waits(idle, webhook, disturb):
    node = start(idle, notify(webhook.url))
    webhook.gate.clear()
    being_sent = node.finished("true", notify=True)
    until(lambda: webhook.arrived)
    waiting = node.finished("true", notify=True)
    running, finish = node.gated(notify=True)
    disturb(node)
    webhook.gate.set()
    finish()
    webhook.expect(f"job {running.id} (")
    assert [webhook.text().count(f"job {job.id} (") for job in (being_sent, waiting, running)] == [1, 1, 1]
    assert webhook.text().count("rolled back") == (disturb is Node.roll_back)


def test_what_a_wrong_url_missed_goes_to_the_mended_one_and_no_url_is_ever_shown(idle, webhook, other):
    webhook.status = 403
    node = start(idle, notify(webhook.url))
    node.cli("drain", "--reason", "kept for later")
    until(lambda: tries(node, "failed"))
    said = [each.message for each in node.client.doctor() if each.subject == "plugin"]
    assert said == ["notify: cannot tell the admins at urls[0]: the server answered with status 403"]

    for options, problem in (
        (f'urls = ["json://a", "nosuch://{SECRET}"]', "Apprise cannot use urls[1]"),
        (f'users.bob = ["slack://{SECRET}/"]', "Apprise cannot use users.bob[0]"),
        (f'urls = "{webhook.url}"', "urls is a list of Apprise URLs"),
        (f'url = ["{webhook.url}"]', "its only options are urls and users"),
        (f'urls = ["json://a/{SECRET}/{{user}}"]', "belongs in users"),
        (f'urls = ["mailto://me:{SECRET}@example.org?to=a@example.org,b@example.org"]', "has several recipients"),
        ('users.bob = ["json://a/{username}"]', "write {user} for"),
        ("urls = []", "it takes 1 to 1000 Apprise URLs"),
    ):
        node.configure(f'\n[plugins.notify]\nuse = "notify"\noptions = {{ {options} }}\n')
        said.append(node.cli("reconfigure", status=1).stderr)
        assert "line 1: plugins.notify: " in said[-1] and problem in said[-1] and "Traceback" not in said[-1]

    node.configure(notify(other.url))
    said += [node.cli("reconfigure", "--dry-run").stdout, node.cli("reconfigure").stdout]
    other.expect("kept for later")
    until(lambda: tries(node, "sent"))
    assert "cannot tell" not in str(node.client.doctor())
    said += [node.cli(*words.split()).stdout for words in ("history --json", "status --json", "metrics")]
    said += [str(list(events(node))), str(node.client.doctor()), node.log(), other.text()]
    said += [(node.dir / "state/plugins/notify/outbox.json").read_text()]
    assert [each for each in said if SECRET in each] == []


def test_notify_is_refused_where_nobody_would_tell(idle, webhook):
    node = idle.start()
    assert "no way to notify" in node.cli("submit", "--notify", "true", status=1).stderr
    deploy(node, notify(somebody=[webhook.url]))
    assert "no way to notify" in node.cli("submit", "--notify", "true", status=1).stderr
    deploy(node, notify(webhook.url))
    first = node.finished("true", notify=True)
    again = node.cli("rerun", first.id).stdout.strip()
    webhook.expect(f"job {again} (sh) succeeded")
    deploy(node)
    assert "the new job has no --notify" in node.cli("rerun", first.id).stderr


def test_without_its_extra_it_says_what_to_install(idle):
    idle.write("site/sitecustomize.py", "import sys; sys.modules['apprise'] = None")
    idle.env["PYTHONPATH"] = str(idle.dir / "site")
    idle.configure(notify("json://127.0.0.1"))
    checked = idle.instard("--check")
    said = checked.stdout + checked.stderr
    assert checked.returncode and "pip install apprise" in said and "Traceback" not in said


def test_a_broken_apprise_fails_a_reconfigure_but_keeps_no_crashed_daemon_down(idle, webhook):
    idle.write("site/empty", "")
    idle.env["PYTHONPATH"] = str(idle.dir / "site")
    node = start(idle, notify(webhook.url))
    broken = node.write("site/requests.py", "raise ImportError")
    node.kill_daemon()
    assert "reinstall Apprise" in node.cli("reconfigure", status=1).stderr
    until(lambda: tries(node, "failed"))
    broken.unlink()
    webhook.expect("reinstall Apprise")
