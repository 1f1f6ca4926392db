"""The methods ListSchedules and StartSchedule."""

from instar import messages as m
from instard.api.intake import HANDOFF_OVER, Intake
from instard.errors import refusal
from instard.notifier import AnyOf
from instard.rpc.calls import Call, Steps, Wait
from instard.schedules.loop import Schedules
from instard.store import Store, topics


def list_schedules(schedules: Schedules, call: Call, request: m.Nothing) -> Steps[m.Schedules]:
    listed = []
    for name, planned in schedules.planned.items():
        shown = m.Schedule(name, planned.settings.cron, planned.timezone, schedules.next_at(planned))
        if last := schedules.last_job(planned):
            shown.last_at, shown.last_id, shown.last_state = last.job.submitted_at, last.job.id, last.job.state
        shown.skipped = schedules.skipped(planned)
        listed.append(shown)
        yield
    return m.Schedules(listed)


def start(
    store: Store, schedules: Schedules, intake: Intake, call: Call, request: m.StartScheduleRequest
) -> m.Submitted | Wait:
    uid, name = call.caller.uid, request.name
    if id := store.keys.find(uid, "StartSchedule", request.key, request):
        return m.Submitted(id)
    if (planned := schedules.planned.get(name)) is None:
        raise refusal("NoSuchService", f"there is no schedule {name}; `instar schedules` lists them", name=name)
    intake.require_open()
    if not schedules.may_start(planned):
        return Wait(AnyOf((HANDOFF_OVER, topics.EVENTS)))  # A verdict is an event.
    if last := schedules.make_way(planned):
        message = (
            f"job {last.job.id} of schedule {name} is still {last.job.state}; wait or cancel it, or set overlap = true"
        )
        raise refusal("WrongState", message, id=last.job.id)
    id = schedules.start(planned)
    store.keys.record(uid, "StartSchedule", request.key, request, id)
    return m.Submitted(id)
