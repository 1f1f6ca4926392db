"""What is refused about proxies, canaries and watches."""

import pytest

from instard.config.convert import convert
from instard.config.load import Document
from instard.config.service_checks import complete
from instard.config.sources import Sources
from instard.errors import LoadError
from tests.support.services import service

HTTP = {"listen": ["127.0.0.1:8000"], "proxy": "http"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"proxy": "http"}, "a.proxy: needs listen"),
        (HTTP | {"proxy": "https"}, "http, tcp"),
        (HTTP | {"proxy": True}, "a.proxy"),
        ({"drain": "1s"}, "a.drain: needs a proxy"),
        ({"canary": {"share": 0.1}}, "a.canary: needs a proxy"),
        (HTTP | {"proxy": "tcp", "canary": {"share": 0.1}}, "which can see requests"),
        (HTTP | {"proxy": "tcp", "trusted_proxies": ["unix"]}, "which can see requests"),
        (HTTP | {"canary": {"share": 10}}, "a.canary.share"),
        (HTTP | {"canary": {"max_errors": 1}}, "a.canary.max_errors"),
        (HTTP | {"canary": {"share": 0.1}, "overlap": False}, "needs overlap"),
        (HTTP | {"ready": "exit"}, "serves nothing"),
        ({"ready": "exit", "watch": "1m"}, "nothing to watch"),
        (HTTP | {"ready": {"http": "http://localhost:{port}/"}}, "a path alone"),
        (HTTP | {"ready": {"http": "/", "host": "a\r\nEvil: 1"}}, "host is for an http probe"),
        (HTTP | {"ready": {"command": ["true"], "host": "a"}}, "host is for an http probe"),
        (HTTP | {"trusted_proxies": ["10.0.0.1\n  mode tcp"]}, "is no address"),
        (HTTP | {"trusted_proxies": ["fe80::1%a #"]}, "is no address"),
        (HTTP | {"trusted_proxies": ["::1"] * 1001}, "over 1000 entries"),
    ],
)
def test_the_error_names_the_key_and_the_cause(tmp_path, keys, words):
    (path := tmp_path / "instar.toml").write_text(service("a", **keys))
    with pytest.raises(LoadError, match=r"line \d+: services\.a\.") as raised:
        document = Document(sources := Sources(str(path), True))
        complete(convert(document).services, document, sources)
    assert words in str(raised.value)
