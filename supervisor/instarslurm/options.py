"""Command lines as GNU's getopt_long reads them. Python's getopt has optional values only from 3.14 on."""

from instarslurm.failure import BadOption, Failure

Given = dict[str, str]  # By long name. An option with no value has "".
_COMMON = "help usage V:version"


class Asked(Exception):
    """For --help or --version."""

    def __init__(self, what: str, syntax: "Syntax") -> None:
        self.what, self.syntax = what, syntax


class Syntax:
    """Each list has words such as `J:job-name=`: perhaps a letter, and `=` for a value or `?` for an optional one.

    Further names follow after `|`. The values of an option in `repeated` add up, with commas between.
    """

    def __init__(self, honoured: str, accepted: str = "", refused: str = "", *, repeated: str = "") -> None:
        self.lists = {"honoured": honoured.split(), "accepted": accepted.split(), "refused": refused.split()}
        self._repeated = repeated.split()
        self._names: dict[str, str] = {}
        self._letters: dict[str, str] = {}
        self._takes: dict[str, str] = {}
        self._refused = set()
        for verdict, words in (("", _COMMON.split()), *self.lists.items()):
            for word in words:
                letter, _, names = word.rstrip("=?").rpartition(":")
                name = names.partition("|")[0]
                self._names |= dict.fromkeys(names.split("|"), name)
                self._letters[letter], self._takes[name] = name, word[-1] if word[-1] in "=?" else ""
                if verdict == "refused":
                    self._refused.add(name)

    def parse(self, words: list[str], *, anywhere: bool = False) -> tuple[Given, list[str]]:
        """The options, and the other words. Options end at the first of those, unless they may be `anywhere`."""
        given, others, rest = Given(), [], words[::-1]
        while rest and (word := rest.pop()) != "--":
            if word.startswith("--"):
                self._long(word, rest, given)
            elif word.startswith("-") and word != "-":
                self._short(word, rest, given)
            else:
                others.append(word)
                if not anywhere:
                    break
        return given, [*others, *reversed(rest)]

    def parse_options_only(self, words: list[str]) -> Given:
        given, others = self.parse(words, anywhere=True)
        if others:
            raise BadOption(f"{others[0]!r} is no option, and no value of one")
        return given

    def _long(self, word: str, rest: list[str], given: Given) -> None:
        typed, equals, value = word[2:].partition("=")
        names = {name for spelling, name in self._names.items() if spelling.startswith(typed)}
        if typed in self._names:
            names = {self._names[typed]}
        if not names or not typed:
            raise BadOption(f"there is no option --{typed}")
        if len(names) > 1:
            raise BadOption(f"--{typed} may mean --{', --'.join(sorted(names))}")
        name = names.pop()
        if equals and not self._takes[name]:
            raise BadOption(f"--{name} takes no value")
        self._take(name, value if equals else None, rest, given)

    def _short(self, word: str, rest: list[str], given: Given) -> None:
        for after, letter in enumerate(word[1:], 2):
            if (name := self._letters.get(letter)) is None:
                raise BadOption(f"there is no option -{letter}")
            if self._takes[name]:
                self._take(name, word[after:] or None, rest, given)
                return
            self._take(name, None, rest, given)

    def _take(self, name: str, value: str | None, rest: list[str], given: Given) -> None:
        if name in ("help", "usage", "version"):
            raise Asked(name, self)
        if value is None and self._takes[name] == "=":
            if not rest:
                raise BadOption(f"--{name} needs a value")
            value = rest.pop()
        self.check(name)
        earlier = given.pop(name, None)  # So that the order is that of the last mention.
        given[name] = f"{earlier},{value}" if earlier and name in self._repeated else value or ""

    def knows(self, name: str) -> bool:
        return name in self._takes

    def check(self, name: str) -> None:
        if name in self._refused:
            raise refusal(f"--{name}")

    def describe(self) -> str:
        import textwrap

        titles = {"honoured": "Options:", "accepted": "Accepted, with no effect on one node:", "refused": "Refused:"}
        blocks = []
        for verdict, words in self.lists.items():
            if words:
                listing = textwrap.wrap("  ".join(map(_spelling, words)), 78, break_on_hyphens=False)
                blocks.append("\n  ".join([titles[verdict], *listing]))
        return "\n\n".join(blocks)


def _spelling(word: str) -> str:
    letter, _, names = word.rstrip("=?").rpartition(":")
    value = {"=": "=", "?": "[=]"}.get(word[-1], "")
    return f"{letter and f'-{letter},'}--{names.partition('|')[0]}{value}"


def refusal(what: str, fix: str = "leave it out") -> Failure:
    return Failure(f"instar does not support {what}, and ignoring it could change the result; {fix}")


def listed(given: Given, name: str) -> list[str]:
    return [each for each in given.get(name, "").split(",") if each]
