"""Finding, fencing and naming GPUs, against stand-ins for the drivers."""

import os

import pytest

from tests.support.standins import Drivers

# No driver is behind the nodes, so opening one fails either way. access(2) asks the fence alone.
OPENABLE = "for node in /dev/nvidia? /dev/dri/renderD*; do if env test -r $node; then echo OPEN=$node; fi; done"


@pytest.fixture
def drivers(idle):
    if idle.backend == "none":
        pytest.skip("fences need a cgroup")
    return Drivers(idle)


def view(node, **options):
    """A job's variables, and under OPEN the GPUs that it can open."""
    job = node.finished(f"env; {OPENABLE}", **options)
    assert job.state == "succeeded", job.reason
    pairs = [line.split("=", 1) for line in node.output(job.id).decode().splitlines() if "=" in line]
    return dict(pairs) | {"OPEN": [os.path.basename(value) for name, value in pairs if name == "OPEN"]}


def test_fenced_gpus_are_numbered_from_zero_and_their_uuids_come_apart(drivers):
    for bus, minor in (("3b", 2), ("5e", 0), ("af", 1)):
        drivers.nvidia(bus, minor, f"GPU-ab{minor}")
    node = drivers.start()
    node.running(gpus=1)
    seen = view(node, gpus=2, env={"HIP_VISIBLE_DEVICES": "7"})
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["INSTAR_GPU_UUIDS"]) == ("0,1", "GPU-ab0,GPU-ab1")
    assert seen["OPEN"] == ["nvidia0", "nvidia1"]
    assert not {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & seen.keys()


@pytest.mark.parametrize(("enforce", "number"), [("true", "1"), ("false", "2")])
def test_the_number_counts_each_gpu_that_the_job_can_open(drivers, enforce, number):
    """The first is denied, the second is absent, the third is left out, and another job has the fourth."""
    for minor in range(5):
        drivers.nvidia(f"1{minor}", minor, with_node=minor != 1)
    listed = '["/dev/nvidia4", "/dev/nvidia3"]'
    node = drivers.start(f'[gpus]\ndevices = {listed}\nenforce = {enforce}\n[jobs]\ndeny_devices = ["/dev/nvidia0"]')
    node.running(gpus=1)
    seen = view(node, gpus=1)
    assert (seen["INSTAR_GPUS"], seen["CUDA_VISIBLE_DEVICES"]) == ("/dev/nvidia4", number)
    assert seen["OPEN"][int(number)] == "nvidia4"


def test_an_absent_denied_node_holds_up_nobody_and_stays_denied(drivers):
    drivers.nvidia("3b", 0)
    drivers.nvidia("5e", 1, with_node=False)
    node = drivers.start('[jobs]\ndeny_devices = ["/dev/nvidia1", "/dev/late"]')
    job, release = node.gated(OPENABLE, gpus=1)
    assert "/dev/late, which does not exist" in node.cli("doctor").stdout
    node.client.reconfigure()
    drivers.mknod("nvidia1", 195, 1)
    release()
    assert node.output(job.id, follow=True) == b"OPEN=/dev/nvidia0\n" and node.status().total.gpus == 1
    node.configure('[jobs]\ndeny_devices = ["/dev/late", "/dev/mistyped"]')
    assert "/dev/mistyped: No such file" in node.cli("reconfigure", status=1).stderr


def test_a_late_driver_is_picked_up_and_only_nodes_that_exist_are_booked(drivers):
    node = drivers.start()
    drivers.nvidia("3b", 0, with_node=False)
    drivers.nvidia("5e", 1)
    seen = view(node, gpus=1)
    assert (node.status().total.gpus, seen["INSTAR_GPUS"], seen["CUDA_VISIBLE_DEVICES"]) == (1, "/dev/nvidia1", "0")
    assert "/dev/nvidia0 is booked only once it can be opened" in node.cli("doctor").stdout


@pytest.mark.long
def test_a_queued_job_waits_for_a_listed_node_that_comes_late(make_node):
    node, config = make_node("none"), '[gpus]\ndevices = ["card"]\nenforce = false\n'
    card = node.dir / "card"
    card.symlink_to("/dev/full")
    node.configure(config)
    node.start().cli("drain")
    id = node.sh("true", gpus=1)
    node.cli("shutdown")
    node.front.wait()
    card.unlink()
    node.start().cli("undrain")
    assert f"waiting for the GPU {card}" in node.log() and str(card) in node.cli("doctor").stdout
    assert node.instard("--check").returncode == 1
    node.client.reconfigure()
    node.kill_daemon()
    node.roll_back()
    node.configure(config.replace('"card"', '"card", "mistyped"'))
    assert "mistyped: No such file" in node.cli("reconfigure", status=1).stderr
    assert node.client.get_job(id).state == "queued"
    card.symlink_to("/dev/full")
    assert node.client.wait(id).gpu_devices == [str(card)]


def test_where_no_gpu_can_be_booked_a_job_keeps_its_own_choice(make_node):
    node = make_node("none")
    node.configure('[gpus]\ndevices = ["/dev/full"]')
    assert view(node.start(), env={"CUDA_VISIBLE_DEVICES": "0"})["CUDA_VISIBLE_DEVICES"] == "0"


def test_amd_gpus_are_found_fenced_and_named(drivers):
    for number, minor in ((0, 0), (2, 129), (10, 128)):
        drivers.amd(number, minor, unique_id=minor)
    node = drivers.start()
    inherited = {"HIP_VISIBLE_DEVICES": "3", "ROCR_VISIBLE_DEVICES": "3", "GPU_DEVICE_ORDINAL": "3"}
    names = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "OPEN")
    assert node.running(gpus=1).gpu_devices == ["/dev/dri/renderD129"]
    seen = view(node, gpus=1, env=inherited)
    assert [seen.get(name) for name in names] == ["0", "0", "0", None, ["renderD128"]]
    assert seen["INSTAR_GPU_UUIDS"] == "GPU-0000000000000080"
    seen = view(node, env=inherited)
    assert [seen.get(name) for name in names] == ["", "", "", None, []]
    node.configure("[gpus]\nenforce = false")
    node.client.reconfigure()
    seen = view(node, gpus=1, env=inherited)  # HIP counts within what ROCr has left.
    assert [seen.get(name) for name in names] == ["1", "0", "0", None, ["renderD128", "renderD129"]]


def test_the_processors_graphics_are_not_booked_beside_nvidia_cards(drivers):
    drivers.amd(0, 0)
    drivers.amd(1, 128)
    drivers.nvidia("3b", 0)
    node = drivers.start()
    assert node.status().total.gpus == 1
    node.configure('[gpus]\ndevices = ["/dev/dri/renderD128", "/dev/nvidia0"]')
    node.client.reconfigure()
    seen = view(node, gpus=2)
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["ROCR_VISIBLE_DEVICES"]) == ("0", "0")


@pytest.mark.parametrize("enforce", ["true", "false"])
@pytest.mark.parametrize("has_driver_files", [True, False])
def test_a_containers_only_gpu_is_number_zero_whatever_its_node(drivers, enforce, has_driver_files):
    """The driver's files tell of all the host's GPUs. Where a sandbox hides them, the node must be listed."""
    config = f"[gpus]\nenforce = {enforce}\n"
    drivers.mknod("nvidia5", 195, 5)
    for minor in range(8 if has_driver_files else 0):
        drivers.nvidia(f"1{minor}", minor, f"GPU-ab{minor}", with_node=False)
    node = drivers.start(config)
    if not has_driver_files:
        assert node.status().total.gpus == 0
        node.configure(config + 'devices = ["/dev/nvidia5"]')
        node.client.reconfigure()
    seen = view(node, gpus=1)
    assert (node.status().total.gpus, seen["INSTAR_GPUS"], seen["CUDA_VISIBLE_DEVICES"]) == (1, "/dev/nvidia5", "0")
    assert seen["INSTAR_GPU_UUIDS"] == ("GPU-ab5" if has_driver_files else "")
    seen = view(node)
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["OPEN"]) == ("", [] if enforce == "true" else ["nvidia5"])
