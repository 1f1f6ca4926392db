"""What the store announces after a commit."""

ANY_FINISHED = "a run finished"
EVENTS = "events"
SERVICES = "services changed"


def state_of(id: str) -> tuple[str, str]:
    return ("state", id)


def steps_of(id: str) -> tuple[str, str]:
    """One of them has finished."""
    return ("steps", id)


def output_of(log: str) -> tuple[str, str]:
    return ("output", log)
