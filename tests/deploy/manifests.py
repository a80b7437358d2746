"""The rendered manifests, and what a kubelet and the cluster's DNS would make of them."""

import shutil
import subprocess
from functools import cache
from typing import NamedTuple

import pytest
import yaml

from tests.deploy.commands import ROOT

# With the ranks of each one's prefill group and decode worker.
OVERLAYS = {
    "cpu": [1, 1],
    "gpu": [1, 1],
    "multi-node": [4, 1],
    "sharded": [2, 2],
    "sharded-multi-node": [4, 2],
    "deepseek-v3.2": [8, 8],
}
SECRET = {"cluster-secret": "sesame", "api-key": "key"}
_INDEX = "apps.kubernetes.io/pod-index"


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}, which .ci/deploy installs")


@cache
def rendered(overlay):
    text = subprocess.check_output([program("kubectl"), "kustomize", ROOT / "deploy/kubernetes" / overlay])
    return list(yaml.safe_load_all(text))


def kuberay():
    """The RayJob, and the rest of its file with the job's pod templates as Pods."""
    job, *rest = yaml.safe_load_all((ROOT / "deploy/ray/kuberay.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    groups = cluster["headGroupSpec"], *cluster["workerGroupSpecs"]
    return job, [*rest, *(as_pod(f"ray-{at}", group["template"]) for at, group in enumerate(groups))]


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def as_pod(name, template):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": template["metadata"] | {"name": name},
        "spec": template["spec"],
    }


class Pod(NamedTuple):
    name: str
    labels: dict
    container: dict
    # The Service that gives it a name of its own.
    subdomain: str | None


def pods_of(objects):
    least = {
        each["spec"]["scaleTargetRef"]["name"]: each["spec"]["minReplicas"]
        for each in of_kind(objects, "HorizontalPodAutoscaler")
    }
    for workload in of_kind(objects, "Deployment", "StatefulSet"):
        name, spec = workload["metadata"]["name"], workload["spec"]
        (container,) = spec["template"]["spec"]["containers"]
        for index in range(spec.get("replicas") or least[name]):
            labels = spec["template"]["metadata"]["labels"] | ({_INDEX: str(index)} if "serviceName" in spec else {})
            yield Pod(f"{name}-{index}", labels, container, spec.get("serviceName"))


def environment_of(pod, address, objects):
    maps = {each["metadata"]["name"]: each["data"] for each in of_kind(objects, "ConfigMap")}
    variables = {}
    for source in pod.container.get("envFrom", ()):
        variables |= maps[source["configMapRef"]["name"]]
    fields = {"status.podIP": address} | {f"metadata.labels['{key}']": value for key, value in pod.labels.items()}
    for variable in pod.container["env"]:
        match variable.get("valueFrom"):
            case None:
                variables[variable["name"]] = variable["value"]
            case {"fieldRef": {"fieldPath": path}}:
                variables[variable["name"]] = fields[path]
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                variables[variable["name"]] = pod.container["resources"]["requests"]["cpu"]
            case {"secretKeyRef": {"name": "splitfill", "key": key, **rest}}:
                if not rest.get("optional"):
                    variables[variable["name"]] = SECRET[key]
            case unknown:
                pytest.fail(f"cannot stand in for {unknown}")
    return variables


def dns_of(objects, pods_by_address):
    """As the lines of a hosts file."""
    for service in of_kind(objects, "Service"):
        name, spec = service["metadata"]["name"], service["spec"]
        for address, pod in pods_by_address.items():
            if spec.get("clusterIP") == "None" and spec["selector"].items() <= pod.labels.items():
                yield f"{address} {name}\n"
                if pod.subdomain == name and spec.get("publishNotReadyAddresses"):
                    yield f"{address} {pod.name}.{name}\n"
