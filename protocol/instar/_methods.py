"""The methods and errors of `io.instar`. `make interface` writes io.instar.varlink from these tables."""

from msgspec import Struct, defstruct

from instar import errors
from instar import messages as m
from instar._exchange import INTERFACE
from instar._idl import describe

ESCAPE_BYTES = "escapeBytes"

METHODS: dict[str, tuple[type[Struct], type[Struct]]] = {
    "Status": (m.Nothing, m.Status),
    "Submit": (m.SubmitRequest, m.Submitted),
    "Release": (m.ReleaseRequest, m.JobReply),
    "GetJob": (m.JobRequest, m.JobReply),
    "ListJobs": (m.ListJobsRequest, m.JobPage),
    "Wait": (m.JobRequest, m.JobReply),
    "Cancel": (m.CancelRequest, m.JobReply),
    "Hold": (m.JobRequest, m.JobReply),
    "Unhold": (m.JobRequest, m.JobReply),
    "Requeue": (m.RequeueRequest, m.JobReply),
    "Rerun": (m.RerunRequest, m.Submitted),
    "ListRuns": (m.JobRequest, m.Runs),
    "Signal": (m.SignalRequest, m.JobReply),
    "Update": (m.UpdateRequest, m.JobReply),
    "Prune": (m.PruneRequest, m.Pruned),
    "Suspend": (m.JobRequest, m.Suspended),
    "Resume": (m.ResumeRequest, m.JobReply),
    "VoteResume": (m.VoteRequest, m.Vote),
    "Input": (m.InputRequest, m.InputTaken),
    "Drain": (m.DrainRequest, m.Drained),
    "Undrain": (m.Nothing, m.Nothing),
    "ListServices": (m.ListServicesRequest, m.Services),
    "StartServices": (m.ServicesRequest, m.Services),
    "StopServices": (m.ServicesRequest, m.Services),
    "RestartServices": (m.RestartRequest, m.Services),
    "RollbackServices": (m.RollbackRequest, m.Services),
    "AbortDeploy": (m.AbortRequest, m.Services),
    "ListReleases": (m.ServiceRequest, m.Releases),
    "ScaleService": (m.ScaleRequest, m.Services),
    "ListSchedules": (m.Nothing, m.Schedules),
    "StartSchedule": (m.StartScheduleRequest, m.Submitted),
    "ListProcesses": (m.JobRequest, m.Processes),
    "GetUsage": (m.UsageRequest, m.UsageReport),
    "GetLoad": (m.Nothing, m.Load),
    "Doctor": (m.Nothing, m.Diagnosis),
    "Logs": (m.LogsRequest, m.LogChunk),
    "Events": (m.EventsRequest, m.Event),
    "Reconfigure": (m.ReconfigureRequest, m.Reconfigured),
    "History": (m.HistoryRequest, m.History),
    "Metrics": (m.Nothing, m.Metrics),
    "Shutdown": (m.ShutdownRequest, m.Stopped),
}

# What an error carries besides its message.
_DETAILS: dict[type[errors.CallError], list[tuple[str, type]]] = {
    errors.NoSuchJob: [("id", str)],
    errors.NoSuchService: [("name", str)],
    errors.KeyConflict: [("id", str)],
    errors.WrongState: [("id", str)],
    errors.Rejected: [("id", str)],
    errors.VoteExpired: [("id", str)],
    errors.CursorExpired: [("oldest", int)],
    errors.RolledBack: [("generation", int), ("phase", str), ("reason", str)],
}


def description() -> str:
    refusals = {}
    for kind in errors._OF_INSTAR:
        fields = [*_DETAILS.get(kind, []), ("message", str)]
        refusals[kind.__name__] = defstruct(kind.__name__, fields, namespace={"__doc__": kind.__doc__})
    preface = (
        "# Jobs, events and reconfigures of an instar node.\n"
        "# A byte that is not UTF-8 travels as NUL and two hex digits. For clients that cannot read that, such as\n"
        f"# varlinkctl, every method also takes {ESCAPE_BYTES}: true, and then answers with \\x and the digits.\n"
    )
    return preface + describe(INTERFACE, METHODS, refusals)
