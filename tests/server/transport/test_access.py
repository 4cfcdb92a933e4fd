"""TLS, tokens, admission under load, and what the log may hold."""

import json
import signal
import subprocess
import threading
import time
import urllib.request

import grpc
import pytest
import trustme

import gatrack
from blocking import Blocking
from gatrack.errors import ConfigurationError
from gatrack_server.engine.capacity import Load
from gatrack_server.runtime.settings import load_settings
from gatrack_server.transport.access import Access
from harness import GATRACK, background_server, eventually, gatrack_command
from tools import Valkey, free_port

ALICE, BOB = "alice-0123456789abcdef", "bob-0123456789abcdefgh"


@pytest.fixture
def pem(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    for name, issuer in ("server", authority), ("client", authority), ("stranger", trustme.CA()):
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("stored", [False, True])
def test_a_session_belongs_to_its_token(connect, serve, clip, stored):
    with Valkey() as valkey:
        store = {"store": valkey.url, "drain_delay_s": 0} if stored else {}
        served = serve(tokens=f"{ALICE}, {BOB}", max_sessions_per_token=1, **store)
        alice, bob, nobody = (connect(served.server.address, token=t) for t in (ALICE, BOB, "x"))
        for client, words in (served.client, "needs a token"), (nobody, "does not know"):
            with pytest.raises(gatrack.AuthenticationError, match=words):
                client.info()
        with alice.start_session(clip.jpegs[0], clip.ball[0]) as session:
            for call in bob.attach, bob.get_session, bob.end_session:
                with pytest.raises(gatrack.SessionNotFoundError):
                    call(session.id)
            with pytest.raises(gatrack.ServerFullError, match="limit of 1 sessions"):
                alice.start_session(clip.jpegs[0])
            bob.start_session(clip.jpegs[0]).close()
            assert session.update(clip.jpegs[1]).box


def test_mutual_tls_lets_in_only_the_authority_s_clients(connect, pem, clip):
    files = {"tls_cert": pem / "server", "tls_key": pem / "server", "tls_client_ca": pem / "ca"}
    with background_server(load_settings(port=0, **files)) as server:
        stranger = gatrack.Tls(pem / "ca", pem / "stranger", pem / "stranger")
        for tls in None, True, gatrack.Tls(pem / "ca"), stranger:
            with pytest.raises(gatrack.ServerUnavailableError):
                connect(server.address, tls=tls).info()
        client = connect(
            server.address, tls=gatrack.Tls(pem / "ca", pem / "client", pem / "client")
        )
        with client.start_session(clip.jpegs[0], clip.ball[0]) as session:
            assert session.update(clip.jpegs[1]).box


def test_the_error_says_which_side_lacks_tls(connect, serve, pem):
    with pytest.raises(gatrack.ServerUnavailableError, match="it does not use TLS"):
        connect(serve().server.address, tls=True).info()
    secure = load_settings(port=0, tls_cert=pem / "server", tls_key=pem / "server")
    unencrypted = pytest.raises(gatrack.ServerUnavailableError, match="so must the caller")
    with background_server(secure) as server, unencrypted:
        connect(server.address).info()


def test_settings_that_would_leave_it_open_or_broken_are_refused(pem):
    (pem / "empty").write_text("# none yet\n")
    for flags, words in [
        ({"host": "0.0.0.0"}, "--allow-unauthenticated"),
        ({"host": "::", "tls_cert": pem / "server", "tls_key": pem / "server"}, "nothing checks"),
        ({"tokens": "hunter2"}, "token 1 of --tokens needs 16"),
        ({"tokens": ""}, "holds no token"),
        ({"tokens_file": pem / "empty"}, "holds no token"),
        ({"tokens_file": "hunter2"}, "No such file"),
        ({"tls_client_ca": pem / "ca"}, "needs both"),
        ({"tls_cert": pem / "server", "tls_key": pem / "client"}, "its unencrypted key"),
        ({"store": "redis://:hunter2/x@localhost"}, "percent-encode"),
        ({"store": "http://:hunter2@localhost"}, "use redis://"),
    ]:
        with pytest.raises(ConfigurationError, match=words) as refusal:
            Access(load_settings(**flags))
        assert "hunter2" not in str(refusal.value)
    for allowed in {"tokens": ALICE}, {"allow_unauthenticated": True}:
        Access(load_settings(host="0.0.0.0", **allowed))
    with pytest.raises(gatrack.InvalidInputError, match="in the clear"):
        gatrack.Client("tracker.invalid:1", token=ALICE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tokens_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "t").write_text(f"# Cameras\r\n{ALICE}  # roof\r\n\r\n {BOB}", encoding)
    access = Access(load_settings(tokens_file=tmp_path / "t"))
    assert len({access.owner([("authorization", f"bearer {t}")]) for t in (ALICE, BOB)}) == 2


def test_the_log_is_json_and_holds_no_secret(pem, clip, monkeypatch):
    port, metrics_port = free_port(), free_port()
    flags = [f"--port={port}", f"--metrics-port={metrics_port}", "--log-format=json"]
    flags += ["--log-level=debug", f"--tls-cert={pem / 'server'}", f"--tls-key={pem / 'server'}"]
    with Valkey("hunter2") as valkey:
        refused = gatrack_command("serve", *flags, f"--store={valkey.url.replace('r2', 'r3')}")
        assert ("cannot use the --store" in refused.stderr, "hunter" in refused.stderr) == (
            True,
            False,
        )
        flags += [f"--store={valkey.url}", f"--tokens={ALICE}", "--drain-delay-s=0"]
        with subprocess.Popen(
            [*GATRACK, "serve", *flags], stderr=subprocess.PIPE, text=True
        ) as run:
            try:
                assert json.loads(run.stderr.readline())["event"] == "serving"
                monkeypatch.setenv("GATRACK_TOKEN", ALICE)
                monkeypatch.setenv("GATRACK_CLIENT_CA", str(pem / "ca"))
                images = clip.write_sequence(pem, 2) / "img"
                done = gatrack_command(
                    "track", images, "--box=9,9,50,50", f"--server=127.0.0.1:{port}"
                )
                assert done.returncode == 0, done.stderr
                valkey.stop()
                log = [run.stderr.readline()]
                while "store_down" not in log[-1]:
                    log.append(run.stderr.readline())
                with urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as page:
                    metrics = page.read().decode()
            finally:
                run.send_signal(signal.SIGTERM)
            log += run.stderr.readlines()
    events = [json.loads(line).get("event") for line in log]
    assert events == ["started", "opened", "ended", "store_down", "stopping"]
    assert "gatrack_store_up 0" in metrics
    assert not [secret for secret in ("hunter2", ALICE) if secret in "".join(log) + metrics]


@pytest.mark.parametrize("live", [False, True])
def test_load_keeps_newcomers_from_live_streams_only(gate, serve, loop, clip, live):
    served = serve(max_load=0.3)
    session = served.client.start_session(clip.jpegs[0], [clip.ball[0]] * 4, live=live)
    gate.close_after(0)
    (sender := threading.Thread(target=session.update, args=[clip.jpegs[1]])).start()
    eventually(lambda: served.metric("load") > 0.35)
    if live:
        with pytest.raises(grpc.RpcError, match="live streams fresh"):
            served.start_session(clip.jpegs[0])
        other = Blocking(gatrack.AsyncClient(served.server.address), loop)
        with other:
            for client in served.client, other:
                assert client.info().limits
                # The refusal comes before the SDK has looked at the frame.
                with pytest.raises(gatrack.ServerFullError, match="live streams fresh"):
                    client.start_session(None)
    else:
        served.client.start_session(clip.jpegs[0])
    gate.opened.set()
    sender.join()
    eventually(lambda: served.metric("load") < 0.3)
    served.client.start_session(clip.jpegs[0])


def test_load_follows_the_work_in_progress(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    load = Load(8)
    with load.working(2), load.working(500):
        now[0] = 20
        assert load.mean() == (2 + 8) / 8
    now[0] = 40
    assert load.mean() == 0


def test_a_token_after_a_stray_space_is_not_shown():
    run = gatrack_command("serve", "--tokens", f"{ALICE},", BOB)
    assert "quote a value" in run.stderr
    assert BOB not in run.stderr


def test_a_failure_to_start_is_a_line_of_the_json_log():
    flags = "--port=0", "--metrics-port=0", "--log-format=json", "--model=absent"
    run = gatrack_command("serve", *flags)
    line = json.loads(run.stderr)
    assert (run.returncode, line["event"]) == (1, "failed")
    assert "no model file absent" in line["message"]
