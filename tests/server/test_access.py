"""Who is answered."""

import pytest
from server.running import CHAT, MESSAGES, RESPONSES, TEXT, body_for, running

from tailbite import InputError
from tailbite.server.access import Access

PAGE = "http://localhost:3000"
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def guarded(engine):
    with running(engine, Access("secret", ["GPU.lan"], [f"{PAGE}/"])) as server:
        yield server


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:80", "127.0.0.1:8000", "[::1]:8000"])
def test_the_servers_own_names_pass(server, host):
    assert server.ask("/v1/models", headers={"Host": host})[0] == 200


@pytest.mark.parametrize(
    "host", ["page.example", "localhost.page.example", "127.0.0.1.page.example", "a@localhost", ""]
)
def test_a_name_that_was_rebound_is_refused(server, host):
    for path in "/health", "/v1/models":
        status, answer = server.ask(path, headers={"Host": host})
        assert (status, answer["error"]["code"]) == (403, "unknown_host")


@pytest.mark.parametrize("origin", ["https://page.example", PAGE, "null"])
def test_no_web_page_may_call(server, origin):
    status, answer = server.ask(TEXT, body_for(TEXT), {"Origin": origin, "Content-Type": "text/plain"})
    assert (status, answer["error"]["code"]) == (403, "unknown_origin")
    assert "access-control-allow-origin" not in server.headers


def test_named_hosts_and_pages_pass(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert guarded.ask(CHAT, headers={"Origin": PAGE, **asking}, method="OPTIONS")[0] == 200
    for key, status in (KEY, 200), ({}, 401):
        assert guarded.ask("/v1/models", headers={"Host": "gpu.lan:8000", "Origin": PAGE, **key})[0] == status
        assert guarded.headers["access-control-allow-origin"] == PAGE
    assert guarded.ask("/v1/models", headers={"Origin": f"{PAGE}1", **KEY})[0] == 403


def test_every_path_but_health_needs_the_key(guarded):
    paths = [CHAT, TEXT, MESSAGES, RESPONSES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize", "/v1/models"]
    for path in *paths, "/v1/models/tiny", "/metrics", "/", "/health/", "/health/../metrics", "//health":
        assert [guarded.ask(path, body)[0] for body in (None, {})] == [401, 401]
    assert guarded.ask("/health")[0] == 200


@pytest.mark.parametrize("key", ["", "secre", "secrets", "SECRET", "sécret"])
def test_a_wrong_key_is_refused_in_each_protocols_shape(guarded, key):
    assert guarded.ask(CHAT, {}, {"Authorization": f"Bearer {key}"})[1]["error"]["code"] == "invalid_api_key"
    status, answer = guarded.ask(MESSAGES, {}, {"x-api-key": key})
    assert (status, answer["type"], answer["error"]["type"]) == (401, "error", "authentication_error")


def test_both_clients_send_the_key(guarded):
    assert guarded.openai.models.list().data[0].id == guarded.anthropic.models.list().data[0].id == "tiny"
    assert guarded.ask("/metrics", headers={"x-api-key": "secret"})[0] == 200


@pytest.mark.parametrize("settings", [{"key": ""}, {"key": "a b"}, {"hosts": ["http://a"]}, {"origins": ["a.example"]}])
def test_settings_that_could_never_match_are_refused(settings):
    with pytest.raises(InputError):
        Access(**settings)
