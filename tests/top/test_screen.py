"""What `instar top` shows in a real terminal, and what its keys do."""

import os
import re
import signal

import pytest

from tests.support.harness import alive, hook, until
from tests.support.services import deploy, look, pids, service
from tests.support.standins import Drivers
from tests.support.tmux import Tmux

pytestmark = pytest.mark.long

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[349][0-8]|10[0-7])[;m]")
BUSY = "while :; do :; done"


def ids(screen):
    return re.findall(r"(?m)^[ >](\d\S*) ", screen.partition(" Jobs")[2])


def state(node, id):
    return node.client.get_job(id).state


def test_one_small_screen_has_the_node_its_jobs_and_its_services(make_node, top):
    node = make_node("auto")
    if not {"cpu", "memory"} <= set(node.start().status().cgroup.controllers):
        pytest.skip("booking needs the cpu and memory controllers")
    deploy(node, '[queue]\ncpus = 4\nmemory = "4G"\n', service("web", instances=2))
    hog = "python3 -c 'import time; x = b\"x\" * (200 << 20); time.sleep(600)'"
    train = node.running(hog, name="train", cpus=3, memory_bytes=1 << 30)
    spin = node.running(BUSY, name="spin", cpus=0.1)
    waiting = node.sh("true", name="next", cpus=2)
    terminal = top(node, env={**node.env, "COLUMNS": "80", "LINES": "24"})
    screen = terminal.expect(
        rf"^{os.uname().nodename[:20]}.* whole host: CPU \d+%, memory \d+%",
        rf"^CPUs .* used +3.1 booked of 4 +{train.user} [\d.]+/3.1, services",
        rf"^Memory .* 2\d\dM used +1G booked of 4G +{train.user} 2\d\dM/1G",
        rf"^Config generation 2; reconfigure applied \d+s ago by {train.user}: ",
        r"^ web +running +2/2 +0 .* release \d",
        "Jobs: 2 running, 1 waiting",
        rf"^>{train.id} +train +{train.user} +running +\d+s +0/3 +2\d\dM/1G",
        rf"^ {spin.id} +spin .* 0\.(0[1-9]|1\d?)/0.1 ",
        rf"^ {waiting} +next .* queued +#1 waits for 2 CPUs$",
    )
    assert ids(screen) == [train.id, spin.id, waiting]  # The instances are not among the jobs.
    assert COLOUR.search(terminal.screen(styled=True))
    node.client.drain(reason="new driver")
    terminal.expect("^Note .*new driver", rf"^ {waiting} .* queued .*drained")
    terminal.press("?")
    terminal.expect("suspend, or resume", "used; booked but idle")
    terminal.press("x", "l")
    for size in ((20, 5), (1, 1), (140, 50)):
        terminal.resize(*size)
        terminal.until(lambda screen, size=size: len(screen.splitlines()) == size[1] and screen.strip())
    terminal.expect(r"^━ Jobs.{120,}━$", rf"^ {waiting} +next .* -/2 .*drained")
    terminal.press("q")
    terminal.expect("ended with 0", without="Jobs")


def test_without_colour_the_selection_and_the_focus_still_show(node, top):
    deploy(node, service("web"))
    job = node.running()
    terminal = top(node, env={**node.env, "NO_COLOR": "1"})
    terminal.expect(f"^>{job.id} .* running", "^━ Jobs", "^─ Services")
    terminal.press("Tab", "c")
    terminal.expect("^>web", "^━ Services", "^─ Jobs", r"Stop service web\? y/n")
    assert not COLOUR.search(terminal.screen(styled=True))


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGQUIT])
def test_a_signal_leaves_the_terminal_as_it_was(node, top, signum):
    terminal = top(node)
    os.kill(terminal.pid(), signum)
    terminal.expect(f"ended with {128 + signum}")
    assert (terminal.variable("alternate_on"), terminal.variable("cursor_flag")) == ("0", "1")


def test_jobs_are_filtered_sorted_and_scrolled(node, top):
    pear, apple = node.running(name="pear").id, node.running(name="apple", labels={"team": "ml"}).id
    spin = node.running(BUSY, name="scratch", nice=19).id
    held = node.sh("true", name="fig", hold=True)
    terminal = top(node)

    def shows(*wanted):
        terminal.until(lambda screen: ids(screen) == list(wanted), wanted)

    shows(pear, apple, spin, held)
    terminal.press("o")
    terminal.expect("by time")
    terminal.press("o")
    terminal.expect("by cpus", f"^[ >]ID.*\n[ >]{spin} ")
    node.client.suspend(spin)
    terminal.type("OOOO")
    shows(apple, held, pear, spin)
    terminal.press("i")
    shows(spin, pear, held, apple)
    terminal.type("/scratch\r")  # In one piece, and each of c, r and s is also a command.
    shows(spin)
    terminal.type("/TEAM=ml run\r")
    shows(apple)
    terminal.type("/held\r")
    shows(held)
    terminal.type("/nothing\rc")
    terminal.expect("No job matches", "q quit")
    terminal.press("Escape")
    shows(spin, pear, held, apple)

    last = [node.sh("true", name=f"a{99 - number}", hold=True) for number in range(40)][-1]
    terminal.expect("of 44")
    terminal.press("End")
    terminal.expect(f"^>{last} ", "-44 of 44")


def test_a_job_that_ends_between_two_listings_is_seen(node, top):
    terminal = top(node)
    terminal.expect("No job runs or waits")
    os.kill(terminal.pid(), signal.SIGSTOP)
    job = node.finished("echo oops; exit 3", name="brief")
    os.kill(terminal.pid(), signal.SIGCONT)
    terminal.expect(rf"^>{job.id} +brief .* failed +{job.reason}")
    terminal.press("l", "c")
    terminal.expect("^oops$", f"Job {job.id} has ended")


def test_the_log_follows_the_selection(node, top):
    deploy(node, service("web", "echo from web; exec sleep 600"))
    script = r"printf '10%%\r50%%\r100%%\n\033[31mred\033[0m\n'; echo on stderr >&2; exec sleep 600"
    job, release = node.gated(script, before="seq 300;")
    until(lambda: node.output(job.id).endswith(b"300\n"))
    flood = node.running("seq 2000000; echo the end; exec sleep 600")
    terminal = top(node)
    terminal.expect(f"^ {flood.id} ")
    terminal.press("l")
    terminal.expect("^299\n300$")
    release()
    terminal.expect("^100%$", "^red$", "^on stderr$", without="^10%|^50%")
    terminal.press("Tab", "Home")
    terminal.expect("^101\n102$", "more below")
    terminal.press("BTab", "Down")
    terminal.expect(f"Log of {flood.id}", "^the end$")
    terminal.press("Tab", "Tab")
    terminal.expect("Log of web", "^from web$")
    terminal.press("l")
    terminal.expect("Jobs", without="Log of")


def test_names_and_output_stay_text(node, top):
    name = "[b]x[/] \x1b[2J[/no]"
    output = rb"[red]a[/red] [@click=app.quit]b[/] \033]2;taken\007 \033[2J \302\233 \377 \342\200\256!\n"
    command = [b"sh", b"-c", b'printf "$0"; exec sleep 600', output, b"\x1b]2;taken\x07\xff"]
    id = node.client.submit(command, name=name)
    wide = node.running(name="漢字" * 60 + "\n")
    node.client.drain(reason="[/]\x1b]2;taken\x07")
    terminal = top(node)
    terminal.expect(f"^>{id} ", re.escape(r"[/]\x1b]2;taken\x07"), f"^ {wide.id} +漢字.*… +{wide.user} +running")
    terminal.press("l", "c")
    terminal.expect(
        re.escape(r"[red]a[/red] [@click=app.quit]b[/] \x1b]2;taken\x07 \x1b[2J \x9b \xff \u202e!"),
        re.escape(rf"Cancel job {id} ([b]x[/] \x1b[2J[/no], of"),
        re.escape(rf"{id} [b]x[/] \x1b[2J[/no]: "),
    )
    terminal.type("n/[/no]\r")
    terminal.expect(re.escape("Jobs with [/no]"), f"^>{id} ")
    assert "taken" not in terminal.variable("pane_title")


def test_a_confirmed_action_hits_the_job_that_was_chosen(node, top):
    first, chosen, last = (node.running(name=name).id for name in ("b", "c", "d"))
    terminal = top(node)
    terminal.expect(f"^ {last} ")
    terminal.type("OOjc")
    terminal.expect(rf"Cancel job {chosen} \(c, of \w+\)\? y/n")
    terminal.press("Enter")
    terminal.expect("q quit")
    terminal.press("s")
    terminal.expect(f"Suspend job {chosen} ")
    above = node.running(name="a").id
    terminal.until(lambda screen: ids(screen) == [above, first, chosen, last])
    terminal.press("y")
    terminal.expect(f"^Suspended job {chosen}", f"^>{chosen} .* suspended")
    assert [state(node, id) for id in (above, first, chosen, last)] == ["running", "running", "suspended", "running"]
    terminal.type("sy")
    terminal.expect(f"^Resumed job {chosen}", f"^>{chosen} .* running")
    terminal.type("ry")
    node.in_run(chosen, 2)
    terminal.expect(f"^Requeued job {chosen}", f"^>{chosen} .* running .* run 2; ", "r requeue")
    terminal.type("cy")
    terminal.expect(f"^>{chosen} .* cancelled")

    # The row leaves the screen under the question, and the selection goes to another.
    terminal.type("/running\rGs")
    terminal.expect(f"Suspend job {last} ")
    node.client.cancel(last)
    terminal.expect(f"^>{first} ", f"Suspend job {last} ")
    terminal.press("y")
    terminal.expect(f"^Cannot suspend job {last}: ")
    assert [state(node, id) for id in (above, first)] == ["running", "running"]


def test_tasks_and_steps_take_actions_too(node, top):
    terminal = top(node)
    array, job = node.sh("exec sleep 600", array="0-1", name="sweep"), node.running()
    step = node.running(in_job=job.id, name="inner")
    terminal.expect(f"^[ >]{array} .* running")
    terminal.type("gl")
    terminal.expect("an array has no log; select one of its tasks")
    terminal.press("l")
    for id, words in ((f"{array}_1", f"{array}_1"), (step.id, "inner"), (array, "sweep")):
        terminal.type(f"/{words}\r")
        terminal.expect(f"Jobs with {words} ", f"^[ >]{id} .* running")
        terminal.type("gcy")
        terminal.expect(f"^Cancelled (job|array) {id}")


def test_a_refusal_is_shown(idle, top):
    idle.configure(hook(idle, "preresume", "echo '[b]not now' >&2; exit 1"))
    node = idle.start()
    job = node.running()
    node.client.suspend(job.id)
    terminal = top(node)
    terminal.expect(f"^>{job.id} .* suspended")
    terminal.type("sy")
    terminal.expect(rf"(?s)^Cannot resume job {job.id}: .*\[b\]not\snow")
    assert state(node, job.id) == "suspended"


def test_a_service_is_restarted_and_its_deploy_shown_and_aborted(node, top):
    deploy(node, service("web", ready={"command": ["test", "!", "-e", "slow"]}))
    before = pids(node, "web")
    terminal = top(node)
    terminal.expect("^ web +running")
    terminal.type("\try")
    terminal.expect("^Restarted service web", "^>web +running", "c stop .* r restart")
    assert pids(node, "web") != before
    slow = node.write("slow", "")
    terminal.type("ry")
    terminal.expect(r"^>web +deploying .* release \d+: 0/1 ready")
    terminal.press("c")
    terminal.expect(r"Abort the deploy of service web\?")
    terminal.press("y")
    terminal.expect("^>web .* rolled back: ")
    slow.unlink()
    terminal.expect("^>web +running")
    terminal.type("cy")
    terminal.expect("^>web +stopped +0/0")
    terminal.type("ry")
    terminal.expect("^Started service web")
    assert look(node, "web").ready == 1


def test_an_abort_does_not_pass_to_a_later_deploy(node, top):
    deploy(node, service("web", ready={"command": ["test", "!", "-e", "slow"]}))
    terminal = top(node)
    terminal.expect("^ web +running")
    slow = node.write("slow", "")
    with node.popen("restart", "web"):
        terminal.expect("^ web +deploying")
        terminal.type("\tc")
        terminal.expect("Abort the deploy")
        slow.unlink()
    slow = node.write("slow", "")
    with node.popen("restart", "web") as later:
        try:
            until(lambda: look(node, "web").deploy)
            terminal.press("y")
            terminal.expect("^Cannot abort the deploy of service web: that deploy has ended")
        finally:
            slow.unlink()
        assert later.wait() == 0


def test_quitting_does_not_drop_a_confirmed_action(idle, top):
    idle.configure(hook(idle, "preresume", f"until [ -e {idle.dir}/go ]; do sleep 0.1; done"))
    node = idle.start()
    job = node.running()
    terminal = top(node)
    terminal.expect(f"^>{job.id} .* running")
    terminal.type("syq")
    if "ended with 4" in terminal.expect("ended with [04]"):  # A busy machine may not answer in time.
        node.client.suspend(job.id)
    assert state(node, job.id) == "suspended"

    terminal = top(node)
    terminal.expect(f"^>{job.id} .* suspended")
    terminal.type("syq")
    terminal.expect(f"^instar: It is unknown whether job {job.id} was resumed", "ended with 4")
    node.write("go", "")


def test_a_refusal_that_comes_while_quitting_is_printed(node, top):
    job = node.running()
    terminal = top(node)
    terminal.expect(f"^>{job.id} .* running")
    terminal.press("s")
    terminal.expect("Suspend job")
    node.client.cancel(job.id)
    node.client.wait(job.id)
    terminal.type("yq")
    terminal.expect(rf"(?s)^instar: (Cannot suspend job {job.id}: .*ended with 1|It is unknown.*ended with 4)")


def test_each_gpu_has_its_holder_and_its_use(idle, top):
    if idle.backend == "none":
        pytest.skip("fences need a cgroup")
    drivers = Drivers(idle)
    for minor in range(8):
        drivers.nvidia(f"1{minor}", minor, f"GPU-a{minor}")
    busy = [10, 90, 0, 0, 0, 0, 0, 50]
    drivers.nvidia_smi("\n".join(f"echo GPU-a{n}, {each}, {each * 512}, 81920" for n, each in enumerate(busy)))
    node = drivers.start(service("llm", gpus=1))
    node.client.start_services("llm")
    job = node.running(gpus=2)
    top(node).expect(
        rf"^GPUs .* 1.5 used +3 booked of 8 +{job.user} 0.9/2, llm 0.1/1, not bo",
        rf"^ nvidia0 +10% +5G/80G service llm +nvidia1 +90% +45G/80G job {job.id}, {job.user}",
        r"^ nvidia6 +0% +0B/80G free +nvidia7 +50% +25G/80G free",
        f"^>{job.id} ",
    )


def test_closing_the_terminal_ends_it(node):
    with Tmux([node.bin / "instar", "top"], node.env) as terminal:
        terminal.expect("q quit")
        pid = terminal.pid()
    until(lambda: not alive(pid))
