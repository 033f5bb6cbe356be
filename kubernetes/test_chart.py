"""What the chart renders, and what it refuses."""

import json
import subprocess
import tomllib

import pytest
from conftest import REPOSITORY, SCRATCH
from control_plane import run

CHART = REPOSITORY / "deploy/helm/phdfs"
AWKWARD = "a\"b'c\\d\n[tls]\nkey = 1 # $(HOME) $$ {{ .Values }} \x7f é 😀: -"
EVERYTHING = {
    "image": {"pullSecrets": ["pull"], "tag": "1"},
    "logFormat": "json",
    "antiAffinity": {"required": False},
    "podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": None},
    "namenode": {
        "ids": [1, 2, 3, 4, 1000000],
        "expose": "LoadBalancer",
        "exposeAnnotations": {"a": "no"},
        "settings": {"cache_size": 2**30, "public_status_page": True, "timing": {"undo": "48h"}},
        "volume": {"storageClass": "ssd"},
    },
    "datanode": {
        "replicas": 2,
        "disks": 2,
        "racks": ["east", AWKWARD],
        "env": [{"name": "AWS_REGION", "value": "north"}],
        "nodeSelector": {"disks": "many"},
        "tolerations": [{"key": "storage", "operator": "Exists"}],
        "podAnnotations": {"a": "no"},
        "serviceAccountName": "loader",
    },
    "gateway": {"enabled": True, "tlsSecret": "https", "s3Domain": "s3.test", "webhdfs": True},
    "client": {"settings": {"trace": AWKWARD, AWKWARD: "1"}},
    "metrics": {"podMonitor": True, "labels": {"release": "prometheus"}},
    "training": {
        "name": "job",
        "client": "alice",
        "image": "trainer:1",
        "command": ["echo", AWKWARD, "no", "1"],
        "resources": {"limits": {"nvidia.com/gpu": 8}},
        "volumes": [{"name": "out", "persistentVolumeClaim": {"claimName": "out"}}],
        "volumeMounts": [{"name": "out", "mountPath": "/out"}],
    },
}


def attempt(*command, stdin):
    return subprocess.run(command, input=stdin, text=True, capture_output=True)


def render(values, *options, release="other"):
    command = ["helm", "template", release, CHART, "--set=image.repository=phdfs", *options]
    return attempt(
        *command,
        "--namespace=strict",
        "-f",
        "-",
        stdin=json.dumps(values, ensure_ascii=False).replace("\x7f", "\\u007f"),
    )


def submit(text):
    options = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json"]
    return attempt("kubectl", "create", *options, "-f", "-", stdin=text)


@pytest.fixture(scope="module")
def everything(api):
    """The chart with every option, and the API server ready to judge it."""
    run("kubectl", "create", "namespace", "strict")
    run("kubectl", "label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted")
    # The Prometheus Operator's kinds, without its schemas.
    for kind in ["PodMonitor", "PrometheusRule"]:
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        spec = {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        api.call("POST", path, definition)
    run("kubectl", "wait", "--for=condition=established", "crd", "--all")
    rendered = render(EVERYTHING, f"--set-file=metrics.rules={REPOSITORY}/deploy/alerts.yml")
    assert rendered.returncode == 0, rendered.stderr
    return rendered.stdout


@pytest.fixture(scope="module")
def accepted(everything):
    submitted = submit(everything)
    assert submitted.returncode == 0, submitted.stderr
    objects = json.loads("[" + submitted.stdout.replace("\n}\n{", "\n},\n{") + "]")
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


def test_the_api_server_accepts_every_option(accepted):
    assert {kind for kind, _ in accepted} == {
        *("ConfigMap", "Service", "PodDisruptionBudget", "StatefulSet", "Deployment", "Job"),
        *("PodMonitor", "PrometheusRule"),
    }
    [group] = accepted["PrometheusRule", "other-metrics"]["spec"]["groups"]
    assert len(group["rules"]) == (REPOSITORY / "deploy/alerts.yml").read_text().count("- alert:")


def test_the_api_server_would_refuse_a_misspelt_field_or_a_privilege(everything):
    spoilt = everything.replace("podManagementPolicy", "podPolicy")
    refusal = submit(spoilt.replace("Escalation: false", "Escalation: true"))
    assert refusal.returncode != 0
    assert 'unknown field "spec.podPolicy"' in refusal.stderr
    assert 'would violate PodSecurity "restricted' in refusal.stderr


def test_values_stay_text_and_numbers_stay_whole(accepted):
    def config(component, name):
        return tomllib.loads(accepted["ConfigMap", f"other-{component}"]["data"][name])

    assert config("datanode", "other-datanode-2.toml")["rack"] == AWKWARD
    client = config("client", "client.toml")
    assert (client["trace"], client[AWKWARD]) == (AWKWARD, "1")
    namenode = config("namenode", "other-namenode-5.toml")
    numbers = [namenode[key] for key in ["id", "cache_size", "default_replication"]]
    assert repr(numbers) == repr([1000000, 2**30, 2])
    [container] = accepted["Job", "other-job"]["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["echo", AWKWARD.replace("$", "$$"), "no", "1"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("image.repository=", "set image.repository"),
        ("datanodes.replicas=4", "datanodes"),
        ("datanode.replicas=0", "/datanode/replicas"),
        ("namenode.ids={1,2}", "1, 3 or 5"),
        ("namenode.ids={1,2,2}", "/namenode/ids"),
        ("datanode.racks={a}", "a rack for each"),
        ("datanode.settings.listen=a", "datanode.settings cannot have listen"),
        ("datanode.volume.size=big", "/datanode/volume/size"),
        ("clusterDomain=a b", "/clusterDomain"),
        ("gateway.enabled=true", "set gateway.tlsSecret"),
        ("gateway.s3Domain=$(HOME)", "/gateway/s3Domain"),
        ("metrics.rules=deploy/alerts.yml", "--set-file"),
        ("training.name=job", "set training.client"),
        ("training.name=job,training.client=a", "set training.command"),
        ("training.name=gateway,training.client=a,training.command={a}", "cannot be gateway"),
    ],
)
def test_a_bad_value_is_named(machine, option, message):
    refusal = render({}, f"--set={option}")
    assert refusal.returncode != 0
    assert message in refusal.stderr


def test_a_release_must_be_fit_for_a_host_name(machine):
    assert "no dot" in render({}, release="a.b").stderr


def test_no_secret_is_printed_from_a_directory_that_lacks_a_key(machine):
    folder = SCRATCH / "incomplete"
    run("phdfs", "init", "--dir", folder, "--namenodes", "n", "--datanodes", "d")
    (folder / "datanode-1/tls/key.pem").unlink()
    for named, message in [(folder, "key.pem"), (SCRATCH, "has no namenode")]:
        refusal = attempt(REPOSITORY / "deploy/helm/secrets", named, "phdfs", stdin="")
        assert (refusal.returncode, refusal.stdout) == (1, "")
        assert message in refusal.stderr
