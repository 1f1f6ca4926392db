"""Who is told where. A URL holds a password or a token, so errors and logs name its place in the config."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from instard.plugin import SetupError

ADMINS = ""
_ANYONE = "*"
_MAX_URLS = 1000
_PLAIN_NAME = re.compile(r"[A-Za-z0-9._-]+")  # Apprise would read "john smith@..." as two recipients.


class Address(Struct, frozen=True):
    place: str  # Such as users.alice[0].
    url: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.url.encode()).hexdigest()[:32]


class Routes:
    def __init__(self, options: Mapping[str, Any]) -> None:
        if options.keys() - {"urls", "users"}:  # A key could be a URL, so it is not quoted.
            raise SetupError("its only options are urls and users")
        users = options.get("users", {})
        if not isinstance(users, dict) or any(not name or ":" in name for name in users):
            raise SetupError('users is a table of user names, as in users = { alice = ["..."], "*" = ["..."] }')
        self._admins = _addresses("urls", options.get("urls", []))
        self._users = {name: _addresses(f"users.{name}", urls) for name, urls in users.items()}
        if not 0 < len(self.examples()) <= _MAX_URLS:
            raise SetupError(f'it takes 1 to {_MAX_URLS} Apprise URLs, as in options = {{ urls = ["..."] }}')
        self.digest = hashlib.sha256(repr((self._admins, self._users)).encode()).hexdigest()[:32]

    def examples(self) -> list[Address]:
        """Each URL in the config, as it would be used."""
        return [*self._admins, *(_for("someone", each) for addresses in self._users.values() for each in addresses)]

    def reaches(self, user: str) -> bool:
        return bool(self.addresses(self.audience(user)))

    def audience(self, user: str | None) -> str:
        """The user, or the admins if the user has no URL. Then news for both can share a message."""
        return user if user and self.addresses(user) else ADMINS

    def addresses(self, audience: str) -> list[Address]:
        if audience == ADMINS:
            return self._admins
        wanted, is_plain = self._users.get(audience) or self._users.get(_ANYONE, []), _PLAIN_NAME.fullmatch(audience)
        return [_for(audience, each) for each in wanted if is_plain or "{user}" not in each.url]


def _addresses(place: str, urls: object) -> list[Address]:
    if not isinstance(urls, list) or not all(isinstance(url, str) for url in urls):
        raise SetupError(f'{place} is a list of Apprise URLs, as in ["..."]')
    if place == "urls" and any("{user}" in url for url in urls):
        raise SetupError('a URL with {user} belongs in users, as in users = { "*" = ["..."] }')
    if any(re.search(r"(?!\{user\})\{(?i:user\w*|name)\}", url) for url in urls):
        raise SetupError(f"in {place}, write {{user}} for the user's name")
    return list({url.strip(): Address(f"{place}[{index}]", url.strip()) for index, url in enumerate(urls)}.values())


def _for(user: str, address: Address) -> Address:
    return Address(address.place, address.url.replace("{user}", user))
