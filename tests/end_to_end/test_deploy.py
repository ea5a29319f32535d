"""The files under deploy/ agree with the server and with each other."""

import json
import re
import subprocess

import psutil
import yaml

from latentserve.model.release import VERSION
from latentserve.service import health_check
from latentserve.service.api.options import ServerOptions
from tests.end_to_end.repository import COMPOSE, ROOT, SHUTDOWN_DELAY
from tests.end_to_end.servers import program


def test_the_delay_outlasts_the_proxys_checks_and_the_grace_period_outlasts_the_drain():
    every, failures = map(
        int, re.search(r"inter (\d+)s fall (\d+)", (ROOT / "deploy/haproxy.cfg").read_text()).groups()
    )
    pod = next(yaml.safe_load_all((ROOT / "deploy/kubernetes/replicas.yaml").read_text()))["spec"]["template"]["spec"]
    assert {"name": "LATENTSERVE_SHUTDOWN_DELAY", "value": str(SHUTDOWN_DELAY)} in pod["containers"][0]["env"]
    assert every * (failures + 1) < SHUTDOWN_DELAY
    for grace in (pod["terminationGracePeriodSeconds"], int(COMPOSE["services"]["replica"]["stop_grace_period"][:-1])):
        assert grace > SHUTDOWN_DELAY + ServerOptions().shutdown_timeout
    assert pod["enableServiceLinks"] is False


def test_rules_and_panels_parse_and_name_real_metrics(server, tmp_path):
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "panels.yml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    subprocess.run([program("promtool"), "check", "rules", tmp_path / "panels.yml"], check=True)
    server.answer(prompt=[5], max_tokens=1)
    named = re.findall(r"latentserve_\w+", " ".join(queries) + (ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert set(named) <= set(re.findall(r"latentserve_\w+", server.get("/metrics").text))


def test_prometheus_finds_its_key_where_compose_writes_it():
    path = ROOT / "deploy/prometheus/prometheus.yml"
    subprocess.run([program("promtool"), "check", "config", "--syntax-only", path], check=True)
    (scrape,) = yaml.safe_load(path.read_text())["scrape_configs"]
    written = re.search(r"PROMETHEUS_API_KEY. > (\S+)", " ".join(COMPOSE["services"]["prometheus"]["entrypoint"]))
    assert scrape["authorization"]["credentials_file"] == written[1]


def test_a_key_at_its_limit_is_named_and_only_a_full_server_asks_for_replicas(tmp_path):
    rising = [
        'latentserve_http_rejections_total{instance="full", reason="queue_full"}',
        'latentserve_http_rejections_total{instance="idle", reason="tokens_per_minute"}',
        'latentserve_requests_total{key="bob", status="429"}',
        'latentserve_requests_total{key="alice", status="200"}',
    ]
    firing = [
        {"labels": '{alertname="LatentserveQueueFull", instance="full"}', "value": 1},
        {"labels": '{alertname="LatentserveKeyRefused", key="bob"}', "value": 1},
    ]
    query = 'sum by (alertname, instance, key) (ALERTS{alertstate="firing", severity="warning"})'
    case = {
        "interval": "1m",
        "input_series": [{"series": series, "values": "0+60x20"} for series in rising],
        "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": firing}],
    }
    rule_files = [str(ROOT / "deploy/prometheus/alerts.yml")]
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": rule_files, "tests": [case]}))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)


def test_kustomize_asks_for_this_release():
    tags = [
        yaml.safe_load(path.read_text())["images"][0]["newTag"] for path in ROOT.glob("deploy/**/kustomization.yaml")
    ]
    assert tags == [VERSION] * 2


def test_the_images_health_check_finds_the_port_that_a_flag_chose(server):
    assert health_check.diagnose(psutil.Process(server.process.pid)) is None
    assert health_check.__name__ in (ROOT / "Dockerfile").read_text()


def test_the_health_check_fails_with_the_engine(start):
    held = start().ready()
    held.engine.step = lambda: 1 / 0
    held.client.post("/generate", json={"prompt": [5]})
    assert "engine has stopped" in health_check.diagnose(psutil.Process())
