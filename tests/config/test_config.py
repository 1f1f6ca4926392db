"""Reading the config, env files, durations and sizes."""

import codecs
import json
import os
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instar._envfile import parse_env
from instar._files import decode_text
from instar._units import format_duration, format_size, parse_duration, parse_size
from instar.text import from_wire, printable, to_wire
from instard.config.convert import convert
from instard.config.lines import line_of
from instard.config.load import Document
from instard.config.sources import Sources
from instard.errors import LoadError

SAVED_AS = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(main, **others):
        for name, content in {"instar": main, **others}.items():
            path = tmp_path / f"{name.replace('__', '/')}.toml"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return convert(Document(Sources(str(tmp_path / "instar.toml"), True)))

    return load


@pytest.mark.parametrize("how", SAVED_AS)
def test_files_as_people_save_them_read_like_clean_ones(load, how):
    config = '# é\n[plugins.a]\nuse = "m"\noptions = { who = "Zoë" }\n'
    assert load(SAVED_AS[how](config)).plugins["a"].options == {"who": "Zoë"}
    with pytest.raises(LoadError, match=r"line 5: plugins\.a\.usee"):
        load(SAVED_AS[how](config + "usee = 1\n"))
    env = "# é\nexport A=Zoë\n\n  B = \"two\\nlines\" # why\nC='$x #y'\nD=a#b # c\nE=\nF= # nothing\n"
    expected = {"A": "Zoë", "B": "two\nlines", "C": "$x #y", "D": "a#b", "E": "", "F": ""}
    assert parse_env(SAVED_AS[how](env)) == expected


@pytest.mark.parametrize("text", ["A=1\nsecret", 'A=1\nB="secret', "A=1\nB='secret' x", "A=1\n1B=secret"])
def test_a_bad_env_file_names_the_line_and_shows_no_value(text):
    with pytest.raises(ValueError, match="line 2") as caught:
        parse_env(text.encode())
    assert "secret" not in str(caught.value)


def test_includes_merge_in_order_and_paths_follow_their_file(load, tmp_path):
    config = load(
        'include = ["d/*.toml", "*.toml"]\n[jobs]\ngrace = "1s"\nmax_grace = "9s"',
        d__1='[jobs]\ngrace = "2s"\n[plugins.a]\nuse = "./a.py"',
        d__2='jobs.grace = "3s"',
    )
    assert (config.jobs.grace, config.jobs.max_grace, config.plugins["a"].use) == (3, 9, f"{tmp_path}/d/a.py")
    with pytest.raises(LoadError, match=r"d/2\.toml, line 2: jobs\.grace: 60 has no unit"):
        load('include = ["d/*.toml"]', d__2="\njobs.grace = 60")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('include = ["gone.toml"]', "line 1: include: cannot read"),
        ('include = "x"', "expected a list"),
        ('[jobs]\ninclude = ["x"]', "before the first table"),
        ("max_running = 1", "did you mean queue.max_running?"),
        ('[queue]\nmax_running = "many"', "line 2: queue.max_running: expected a whole number, got a string"),
        ("[queue]\nmax_running = 0", ">= 1"),
        ('[jobs.maxima]\ntime = "0"', "at least 1ms; 0 does not mean no limit"),
        ("queue = 3", "expected a table"),
        ('[reconfigure]\ntimeout = "unlimited"', "cannot be unlimited"),
        ('[daemon]\nlog_level = "loud"', "one of debug"),
        ('[metrics]\nlisten = "9741"', "127.0.0.1:9741"),
        ("\n[plugins.a]", "line 2: plugins.a: needs the key use"),
        ('[plugins."../x"]\nuse = "m"', "a name is a letter"),
        ('[jobs.defaults]\nmemory = "2G"\n[jobs.maxima]\nmemory = "1G"', "line 2: jobs.defaults.memory: is more"),
        (b"\n# caf\xe9", "line 2: this is not UTF-8"),
        pytest.param("a = " + "[" * 100_000, "nested", id="deep list"),
        pytest.param("a." * 100_000 + "a = 1", "nested", id="deep key"),
        pytest.param("#" * (5 << 20), "4 MiB", id="huge"),
    ],
)
def test_errors_name_the_place_and_the_fix(load, text, words):
    with pytest.raises(LoadError) as caught:
        load(text)
    assert words in str(caught.value)


def test_a_fifo_is_no_config(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(LoadError, match="not a regular file"):
        Document(Sources(str(tmp_path / "fifo"), True))


@given(
    st.lists(st.sampled_from(['"""\nk9 = 1\n[t9]"""', "[\n1, # ]\n[2]]", "'#'", "{ a = ']' }", '"\\""']), max_size=8)
)
def test_lines_are_found_past_any_value(values):
    text, lines = "", {}
    for index, value in enumerate([*values, "1"]):
        text += f"[t{index}]\n"
        lines[f"t{index}", f"k{index}"] = text.count("\n") + 1
        text += f'"k{index}" = {value}\n'
    tomllib.loads(text)
    assert {path: line_of(text, path) for path in lines} == lines


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("2d", 172800), ("01:30:00", 5400), ("2-00:00:00", 172800), ("0", 0), ("1.5m", 90)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(("text", "size"), [("512M", 512 << 20), ("1.5GiB", 3 << 29), ("1k", 1024), ("7B", 7)])
def test_sizes(text, size):
    assert parse_size(text) == size


@given(st.text("0123456789.:-smhdwKMGiB eé٣", max_size=80))
def test_any_text_is_a_quantity_or_a_clear_error(text):
    for parse in (parse_duration, parse_size):
        try:
            assert 0 <= parse(text) <= 2**62
        except ValueError as error:
            assert any(word in str(error) for word in ("write", "at most", "more than"))


@given(st.floats(0.001, 3e9), st.integers(0, 2**61))
def test_what_we_print_can_be_typed_back(seconds, size):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.06)
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.06)


@given(st.binary().filter(lambda data: 0 not in data))
def test_any_bytes_cross_json_and_print_harmlessly(data):
    wire = json.loads(json.dumps(to_wire(data), ensure_ascii=False).encode())
    assert from_wire(wire) == data and printable(wire).isprintable()


@pytest.mark.parametrize("mark", ["", "\ufeff", "\ufeff\ufeff"], ids=["no mark", "a mark", "two marks"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "\n", "#", "#\u4e00\n", "A=é\U0001f600\r\nB=1\r"])
def test_text_in_any_unicode_encoding_is_read(text, encoding, mark):
    assert decode_text((mark + text).encode(encoding)) == text.replace("\r\n", "\n").replace("\r", "\n")
