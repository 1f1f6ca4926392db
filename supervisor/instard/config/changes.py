"""What differs between two generations, fit to be shown: secrets are compared, never told."""

import hashlib
import json
import re
from typing import Any

from instar.messages import Change
from instard.config.lines import KeyPath, dotted
from instard.config.load import is_table_list, leaves

MASK = "***"
_SECRET_NAME = re.compile(r"secret|token|pass|key|credential|auth|private|pin\b", re.IGNORECASE)
_MAX_SHOWN = 200

# By key: a digest of the value, and what may be shown of it.
Settings = dict[str, tuple[str, str]]


def setting(shown: str, value: object) -> tuple[str, str]:
    encoded = json.dumps(value, sort_keys=True, default=str).encode()
    return hashlib.sha256(encoded).hexdigest()[:32], shown


def flatten(tree: dict[str, Any], path: KeyPath = ()) -> Settings:
    settings: Settings = {}
    for key, value in tree.items():
        here = (*path, key)
        if isinstance(value, dict):
            settings |= flatten(value, here)
        elif is_table_list(value):
            for index, item in enumerate(value):
                settings |= flatten(item, (*here, index))
        else:
            settings[dotted(here)] = setting(_show(here, value), value)
    return settings


def _show(path: KeyPath, value: object) -> str:
    # No name tells a webhook's URL from a harmless one, so all text that we do not define is masked.
    if path[0] == "plugins" and path[2:3] == ("options",):
        has_text = any(isinstance(leaf, str) for _, leaf in leaves({"": value}))
        if has_text or _SECRET_NAME.search(dotted(path[3:])):
            return MASK
    if path[0] in ("services", "schedules") and path[2:3] == ("env",):
        return MASK
    if path[0] == "services" and path[-1] == "http" and re.search("[?@]", str(value)):
        return MASK
    if path[-1] in ("command", "wrapper") and isinstance(value, list) and len(value) > 1:
        value = [value[0], MASK]
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "..."


def compare(old: Settings, new: Settings) -> list[Change]:
    changes = []
    for key in sorted(old.keys() | new.keys()):
        if key not in old:
            changes.append(Change("added", key, None, new[key][1]))
        elif key not in new:
            changes.append(Change("removed", key, old[key][1], None))
        elif old[key][0] != new[key][0]:
            changes.append(Change("changed", key, old[key][1], new[key][1]))
    return changes
