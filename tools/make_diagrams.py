"""Draws the diagrams of docs/design/architecture.md from the transition tables. `make diagrams` runs this."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from instar.messages import FINAL_STATES
from instard.handoff.phases import TABLES
from instard.model import deploys, lifecycle, proxies, slots, states
from instard.model.table import Table

PAGE = Path(__file__).parent.parent / "docs/design/architecture.md"
_MARKED = re.compile(r"(<!-- diagram: ([a-z ]+) -->\n```mermaid\n).*?(```)", re.DOTALL)


def _of_table(table: Table) -> Iterator[str]:
    for phase, row in table.rows.items():
        for after in dict.fromkeys(after for cell in row.values() for after in cell.leads_to):
            events = ", ".join(event.__name__ for event, cell in row.items() if after in cell.leads_to)
            yield f"{phase} --> {after}: {events}"


def _of_states(moves: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
    for state, following in moves.items():
        yield from (f"{state} --> {after}" for after in following if after not in FINAL_STATES)
        if finals := [after for after in following if after in FINAL_STATES]:
            yield f"{state} --> [*]: {'any end' if len(finals) == len(FINAL_STATES) else ', '.join(finals)}"


def _of_handoff(side: str) -> Iterator[str]:
    for phase, (on_success, on_failure) in TABLES[side].items():
        yield f"{phase} --> {on_success}"
        if on_failure is not on_success:
            yield f"{phase} --> {on_failure}: fails"


def diagrams() -> dict[str, list[str]]:
    return {
        "job states": list(_of_states(states.JOB_MOVES)),
        "job phases": list(_of_table(lifecycle.TABLE)),
        "slots": list(_of_table(slots.TABLE)),
        "deploys": list(_of_table(deploys.TABLE)),
        "proxies": list(_of_table(proxies.TABLE)),
        "new daemon": list(_of_handoff("new")),
    }


def redrawn(page: str) -> str:
    drawn = diagrams()

    def draw(match: re.Match[str]) -> str:
        lines = "".join(f"    {line}\n" for line in ("direction LR", *drawn[match[2]]))
        return f"{match[1]}stateDiagram-v2\n{lines}{match[3]}"

    return _MARKED.sub(draw, page)


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
