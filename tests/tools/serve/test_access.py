"""Who may use the server. Foreign hosts and origins are only headers here, sent to the test's own server."""

import sys
from unittest import mock

import pytest
from diffusion_lfm.tools.cli.arguments import build_parser
from diffusion_lfm.tools.serve.access import Access
from diffusion_lfm.tools.serve.command import read_access
from servers import CHAT, serve
from starlette.testclient import TestClient

ROUTE = "/v1/chat/completions"
BODY = {"messages": CHAT, "max_tokens": 1}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-stainless-os"}


def access_of(*flags):
    return read_access(build_parser().parse_args(["serve", *flags]))


@pytest.fixture(scope="module")
def served(shared_model):
    access = Access(origins=("HTTPS://App.example:443/",), hosts=("Proxy.example",))
    with serve(shared_model("lfm2"), access=access) as served:
        yield served


def post(served, **headers):
    return served.http.post(ROUTE, json=BODY, headers=headers)


def test_only_loopback_and_allowed_hosts_are_answered(served):
    for host in ("localhost", "LOCALHOST:8000", "app.localhost", "127.0.0.1:1", "[::1]:8000", "proxy.example:443"):
        assert post(served, Host=host).status_code == 200
    for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "evillocalhost", "0.0.0.0", ""):
        refusal = post(served, Host=host)
        assert refusal.status_code == 400 and "--allow-host" in refusal.json()["error"]["message"]
        assert served.http.get("/metrics", headers={"Host": host}).status_code == 400


def test_hosts_are_checked_only_on_loopback_without_a_key():
    for flags in ([], ["--host", "localhost"], ["--host", "127.1"], ["--host", "::1"]):
        assert "*" not in access_of(*flags).allowed_hosts
    assert "127.0.0.2" in access_of("--host", "127.0.0.2").allowed_hosts
    for flags in (["--host", "0.0.0.0"], ["--host", "::"], ["--host", ""], ["--api-key", "sesame"]):
        assert access_of(*flags).allowed_hosts == ["*"]


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:3000", "https://ui.localhost", "http://127.0.0.1", "http://[::1]:5", "https://app.example"],
)
def test_local_and_allowed_pages_get_cors(served, origin):
    preflight = served.http.options(ROUTE, headers=PREFLIGHT | {"Origin": origin})
    assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
    streamed = served.http.post(ROUTE, json=BODY | {"stream": True}, headers={"Origin": origin})
    refused = served.http.post(ROUTE, json={}, headers={"Origin": origin})
    for response, status in ((preflight, 200), (post(served, Origin=origin), 200), (streamed, 200), (refused, 400)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, origin)


def test_a_foreign_page_runs_nothing(served):
    foreign = ["https://evil.example", "http://localhost.evil.example", "http://127.0.0.1.evil.example", "null", ""]
    with served.recording() as sequences:
        for origin in (*foreign, "http://app.example", "https://app.example:8443"):
            preflight = served.http.options(ROUTE, headers=PREFLIGHT | {"Origin": origin})
            metrics = served.http.get("/metrics", headers={"Origin": origin})
            for response in (preflight, metrics, post(served, Origin=origin)):
                assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
                assert "--allow-origin" in response.json()["error"]["message"]
    assert not sequences


def test_a_body_that_a_web_form_could_forge_is_refused(served):
    for kind in ("text/plain", "Text/Plain; charset=utf-8", "text/plain; application/json", "multipart/form-data"):
        assert post(served, **{"Content-Type": kind}).status_code == 415
    for kind in ("Application/JSON; charset=utf-8", "application/x-www-form-urlencoded"):  # curl -d sends the second.
        assert post(served, **{"Content-Type": kind}).status_code == 200


def test_any_of_the_keys_opens_every_route_and_a_preflight_needs_none(lfm):
    with serve(lfm, access=access_of("--api-key", "one", "--api-key", "two")) as served:
        statuses = [post(served, Authorization=f"Bearer {key}").status_code for key in ("one", "two", "onetwo", "o")]
        assert statuses == [200, 200, 401, 401]
        for path in ("/", "/v1/models/a", "/api/tags", "/docs", "/health/x", "/v1/models/health"):
            assert served.http.get(path).status_code == 401
        page = {"Origin": "http://localhost:3000"}
        assert served.http.options(ROUTE, headers=PREFLIGHT | page).status_code == 200
        assert post(served, **page).headers["access-control-allow-origin"] == page["Origin"]
        assert post(served, Authorization="Bearer one", Host="any.example").status_code == 200
        assert post(served, Authorization="Bearer one", Origin="https://evil.example").status_code == 403


def test_the_environments_key_counts_only_without_the_flag(monkeypatch):
    monkeypatch.setenv("DIFFUSION_LFM_API_KEY", "kept")
    assert access_of().api_keys == ("kept",) and access_of("--api-key", "new").api_keys == ("new",)


def test_a_replica_has_the_same_checks_and_its_share_of_the_memory(adapter_folder, monkeypatch):
    """Ray itself is in test_replicas.py. Here a stand-in hands over the application that a replica would run."""
    from diffusion_lfm.tools.serve.replicas import build

    ray_serve = mock.Mock()
    monkeypatch.setitem(sys.modules, "ray.serve", ray_serve)
    monkeypatch.setattr("diffusion_lfm.tools.serve.memory.available_memory", lambda device: 1000 << 20)
    build({"replicas": "5", "flags": f"--model {adapter_folder('lfm2')} --allow-host ray.example"})
    (load,) = ray_serve.ingress.call_args.args
    app = load()
    assert app.state.server.memory.budget == 30 << 20
    with TestClient(app, base_url="http://ray.example") as client:
        headers = [{}, {"Host": "evil.example"}, {"Origin": "https://evil.example"}, {"Content-Type": "text/plain"}]
        assert [client.post(ROUTE, json=BODY, headers=header).status_code for header in headers] == [200, 400, 403, 415]
