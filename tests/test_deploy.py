"""The files in deploy/ and the compose files, read by the programs that they are written for."""

import contextlib
import json
import os
import queue
import re
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import kubernetes_validate
import pytest
import yaml
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from gatrack_server.runtime.metrics import Metrics
from gatrack_server.runtime.settings import Settings
from harness import eventually
from tools import ROOT, Proxy, free_port, tool

DEPLOY = ROOT / "deploy"
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
SINGLE, REPLICAS, TLS = (f"docker-compose{form}.yml" for form in ("", ".replicas", ".tls"))


def run(name, *arguments, **environment):
    command = [tool(name), *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | environment, "stderr": None, "text": True}
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout


def compose(*files, password=""):
    flags = [f"--file={name}" for name in files]
    flags += ["--profile=*", f"--env-file={os.devnull}", "config", "--format=json"]
    return json.loads(run("docker-compose", *flags, STORE_PASSWORD=password))["services"]


def beyond_loopback(services):
    ports = [(name, port) for name in services for port in services[name].get("ports", [])]
    return [(name, port["target"]) for name, port in ports if port.get("host_ip") != "127.0.0.1"]


def unknown_settings(variables):
    known = {f"GATRACK_{name.upper()}" for name in Settings.model_fields}
    return {name for name in variables if name.startswith("GATRACK_")} - known


@pytest.mark.parametrize("file", [SINGLE, REPLICAS])
def test_compose_stays_on_loopback_and_names_what_exists(file):
    services = compose(file)
    assert beyond_loopback(services) == []
    for service in services.values():
        assert not unknown_settings(service.get("environment", {}))
        assert "build" not in service or int(service["shm_size"]) == 2**30
        for volume in service.get("volumes", []):
            assert volume["type"] != "bind" or (ROOT / volume["source"]).is_file()
    [targets] = (v["source"] for v in services["prometheus"]["volumes"] if "targets" in v["target"])
    groups = yaml.safe_load((ROOT / targets).read_text())
    assert {t.split(":")[0] for group in groups for t in group["targets"]} <= services.keys()


def test_the_documented_override_serves_accurate_without_a_gpu(tmp_path):
    page = (ROOT / "docs/deployment.md").read_text()
    (override := tmp_path / "override.yml").write_text(page.split("```yaml")[1].split("```")[0])
    server = compose(SINGLE, override)["gatrack"]
    assert (server["build"]["target"], server["environment"]["GATRACK_DEVICE"]) == ("cuda", "cpu")
    assert not unknown_settings(server["environment"])
    assert "deploy" not in server


def test_compose_opens_only_grpc_and_only_with_secrets():
    services = compose(REPLICAS, TLS, password="secret")
    assert beyond_loopback(services) == [("haproxy", 50051)]
    assert services["haproxy"]["environment"]["PROXY_CERTIFICATE"]
    assert "ports" not in services["valkey"]
    assert services["valkey"]["command"][-2:] == ["--requirepass", "secret"]
    for name in ("replica-1", "replica-2"):
        environment = services[name]["environment"]
        assert environment["GATRACK_ALLOW_UNAUTHENTICATED"] == "false"
        assert environment["GATRACK_TOKENS_FILE"]
        assert not unknown_settings(environment)
    with pytest.raises(subprocess.CalledProcessError):
        compose(REPLICAS, TLS)


@pytest.mark.parametrize(("overlay", "image", "gpus"), [("base", "cpu", None), ("gpu", "cuda", 1)])
def test_the_manifests_fit_the_schema_and_the_server(overlay, image, gpus):
    objects = list(yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes" / overlay)))
    for item in objects:
        kubernetes_validate.validate(item, "1.33", strict=True)
    specs = {o["kind"]: o["spec"] for o in objects if o["metadata"]["name"] == "gatrack"}
    template = specs["Deployment"]["template"]
    labels = template["metadata"]["labels"]
    assert specs["Service"]["selector"] == labels
    assert specs["PodDisruptionBudget"]["selector"]["matchLabels"] == labels
    [server] = template["spec"]["containers"]
    assert server["image"] == f"gatrack:{image}"
    assert server["resources"]["limits"].get("nvidia.com/gpu") == gpus
    variables = {variable["name"]: variable.get("value") for variable in server["env"]}
    assert not unknown_settings(variables)
    [shared] = (m["name"] for m in server["volumeMounts"] if m["mountPath"] == "/dev/shm")
    [volume] = (each for each in template["spec"]["volumes"] if each["name"] == shared)
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": "1Gi"}
    stop_s = float(variables["GATRACK_DRAIN_DELAY_S"]) + Settings().stop_grace_s
    assert stop_s < template["spec"]["terminationGracePeriodSeconds"]


def test_prometheus_accepts_its_files_and_the_dashboard_s_queries(tmp_path):
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    rules = [{"record": "q", "expr": q.replace("$__rate_interval", "20s")} for q in QUERIES]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "q", "rules": rules}]}))
    run("promtool", "check", "rules", "--lint=none", tmp_path / "rules.yml")


def test_every_alert_fires_when_it_should_and_is_explained():
    cases = DEPLOY / "prometheus/alerts.test.yml"
    run("promtool", "test", "rules", cases)
    alerts = {rule["alert"] for rule in RULES}
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == alerts
    page = (ROOT / "docs/deployment.md").read_text()
    assert set(re.findall(r"^\| `(Gatrack\w+)`", page, re.MULTILINE)) == alerts


def test_every_metric_and_label_in_use_exists_before_its_first_event():
    families = Metrics(CollectorRegistry(), with_store=True).registry.collect()
    samples = [sample for family in families for sample in family.samples]
    manifests = [path.read_text() for path in DEPLOY.glob("kubernetes/**/*.yaml")]
    text = "\n".join([*QUERIES, *(rule["expr"] for rule in RULES), *manifests])
    selectors = re.findall(r"(gatrack_\w+)(\{.*?\})?", text)
    assert len(selectors) > len(RULES)
    for name, selector in selectors:
        labels = set(re.findall(r'(\w+)="(.*?)"', selector))
        assert any(s.name == name and labels <= s.labels.items() for s in samples), name + selector


class Replica:
    """Answers each message with its name. `status` is that of /ready, and None is silence."""

    def __init__(self, name, stack):
        self.status, self.delay_s = 200, 0
        ended = threading.Event()

        class Ready(BaseHTTPRequestHandler):
            def do_GET(handler):  # noqa: N805
                if not ended.wait(self.delay_s if self.status else None):
                    handler.send_response_only(self.status if handler.path == "/ready" else 404)
                    handler.end_headers()

        http = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Ready))
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        stack.callback(http.shutdown)
        stack.callback(ended.set)
        echo = grpc.stream_stream_rpc_method_handler(lambda messages, _: (name for _ in messages))
        handler = grpc.method_handlers_generic_handler("test", {"Name": echo})
        self.server = grpc.server(ThreadPoolExecutor(8), [handler])
        self.ports = self.server.add_insecure_port("127.0.0.1:0"), http.server_port
        self.server.start()
        stack.callback(self.server.stop, None)


class Stream:
    def __init__(self, channel):
        self.messages = queue.SimpleQueue()
        self.call = channel.stream_stream("/test/Name")(iter(self.messages.get, None), timeout=20)
        self.call.add_callback(lambda: self.messages.put(None))
        self.replica = self.ask()

    def ask(self):
        self.messages.put(b"?")
        return next(self.call)


def active_replicas(proxy):
    with urllib.request.urlopen(f"http://{proxy.metrics_address}/metrics") as response:
        families = {f.name: f for f in text_string_to_metric_families(response.read().decode())}
    [sample] = families["haproxy_backend_active_servers"].samples
    assert sample.labels == {"proxy": "replicas"}
    return sample.value


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def balanced(stack):
    """Two replicas, the proxy, one connection to it, and a stream to each replica."""
    a, b = Replica(b"a", stack), Replica(b"b", stack)
    proxy = stack.enter_context(Proxy([a.ports, b.ports]))
    channel = stack.enter_context(grpc.insecure_channel(proxy.address))
    streams = sorted((Stream(channel) for _ in range(2)), key=lambda stream: stream.replica)
    assert [stream.replica for stream in streams] == [b"a", b"b"]
    return a, b, proxy, channel, *streams


def test_a_draining_replica_keeps_its_streams_and_gets_no_more(balanced):
    a, _, proxy, channel, to_a, _ = balanced
    a.status = 503
    eventually(lambda: active_replicas(proxy) == 1, timeout_s=2)
    assert [Stream(channel).replica for _ in range(4)] == [b"b"] * 4
    time.sleep(1)
    assert to_a.ask() == b"a"
    a.status = 200
    eventually(lambda: active_replicas(proxy) == 2)
    assert Stream(channel).replica == b"a"


def test_a_frozen_replica_loses_its_streams_and_a_slow_one_does_not(balanced):
    a, b, _, _, to_a, to_b = balanced
    a.status, b.delay_s = None, 1
    eventually(to_a.call.done, timeout_s=8)
    assert to_b.ask() == b"b"


def test_a_refused_connection_goes_to_the_other_replica(stack):
    """As it must between a replica's death and the check that notices it."""
    b = Replica(b"b", stack)
    proxy = stack.enter_context(Proxy([(free_port(), b.ports[1]), b.ports]))
    channel = stack.enter_context(grpc.insecure_channel(proxy.address))
    started = time.monotonic()
    assert [Stream(channel).replica for _ in range(4)] == [b"b"] * 4
    assert time.monotonic() - started < 2


def test_the_proxy_speaks_only_tls_once_it_has_a_certificate(stack, tmp_path):
    key, certificate, both = (tmp_path / name for name in ("key", "certificate", "both.pem"))
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    run("openssl", *request.split(), "-keyout", key, "-out", certificate)
    both.write_bytes(certificate.read_bytes() + key.read_bytes())
    proxy = stack.enter_context(Proxy([Replica(b"a", stack).ports] * 2, both))
    trust = grpc.ssl_channel_credentials(certificate.read_bytes())
    assert Stream(stack.enter_context(grpc.secure_channel(proxy.address, trust))).replica == b"a"
    with pytest.raises(grpc.RpcError):
        Stream(stack.enter_context(grpc.insecure_channel(proxy.address)))
