"""The manifests, without a container engine: against the schemas, against an API server, and run as processes."""

import contextlib
import json
import subprocess

import httpx
import pytest
import trustme

from splitfill import Sampling, ScoreOptions
from tests.deploy import manifests
from tests.deploy.commands import COMMAND, ROOT, is_healthy, running
from tests.deploy.manifests import OVERLAYS, SECRET, of_kind, program, rendered
from tests.deploy.network import Network
from tests.support import oracle
from tests.support.clusters import Handle, Services, wait_until

pytestmark = pytest.mark.deploy


def objects_of(name):
    return manifests.kuberay()[1] if name == "kuberay" else rendered(name)


@pytest.mark.parametrize("name", [*OVERLAYS, "kuberay"])
def test_the_manifests_fit_the_schemas(name):
    schemas = pytest.importorskip("kubernetes_validate", reason="needs kubernetes-validate, which .ci/deploy installs")
    objects = objects_of(name)
    assert len(objects) >= 4
    for each in objects:
        schemas.validate(each, "1.34", strict=True)
    with pytest.raises(schemas.ValidationError):
        schemas.validate(of_kind(objects, "Service")[0] | {"spec": {"selectors": {}}}, "1.34", strict=True)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against an API server on loopback. It has no nodes, so nothing that it accepts runs."""
    folder, authority = tmp_path_factory.mktemp("kubernetes"), trustme.CA()
    certificate, key, ca, tokens = (folder / name for name in ("cert.pem", "key.pem", "ca.pem", "tokens.csv"))
    leaf = authority.issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(certificate)
    leaf.private_key_pem.write_to_path(key)
    authority.cert_pem.write_to_path(ca)
    tokens.write_text("sesame,admin,admin,system:masters\n")
    with Services() as services:
        store, peers, port = f"http://{services.address()}", f"http://{services.address()}", services.port()
        etcd = (
            f"--data-dir={folder}/etcd --listen-client-urls={store} --advertise-client-urls={store} --log-level=error "
            f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        )
        server = (
            f"--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} "
            f"--tls-cert-file={certificate} --tls-private-key-file={key} --token-auth-file={tokens} "
            f"--service-account-key-file={key} --service-account-signing-key-file={key} "
            "--service-account-issuer=https://127.0.0.1 --service-cluster-ip-range=10.96.0.0/16 "
            "--endpoint-reconciler-type=none --disable-admission-plugins=ServiceAccount"
        )
        log = services.enter_context((folder / "log").open("w"))
        for name, flags in (("etcd", etcd), ("kube-apiserver", server)):
            services.enter_context(running([program(name), *flags.split()], {}, stderr=log))
        command = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--certificate-authority={ca}"]
        command += ["--token=sesame", "--kubeconfig=/dev/null", f"--cache-dir={folder}", "--warnings-as-errors"]

        def run(*arguments, objects=()):
            text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
            return subprocess.run([*command, *arguments], input=text, capture_output=True, text=True, timeout=60)

        wait_until(lambda: run("get", "--raw=/readyz").returncode == 0, 120)
        assert run("apply", "-f-", objects=of_kind(rendered("cpu"), "Namespace")).returncode == 0
        yield run


@pytest.mark.parametrize("name", [*OVERLAYS, "kuberay"])
def test_an_api_server_takes_the_manifests_under_the_restricted_profile(kubectl, name):
    objects = objects_of(name)
    workloads = of_kind(objects, "Deployment", "StatefulSet")
    # The profile is enforced on Pods, and no controller runs to make them.
    pods = [manifests.as_pod(each["metadata"]["name"], each["spec"]["template"]) for each in workloads]
    flags = "--namespace=splitfill", "--validate=strict", "--dry-run=server"  # so that overlays do not meet
    applied = kubectl("apply", *flags, "-f-", objects=objects + pods)
    assert (applied.returncode, applied.stderr) == (0, "")
    assert len(applied.stdout.splitlines()) == len(objects + pods)

    pod = of_kind(objects + pods, "Pod")[0]
    lax = pod | {"metadata": {"name": "lax"}, "spec": pod["spec"] | {"securityContext": {}}}
    assert "violates PodSecurity" in kubectl("apply", "--namespace=splitfill", "-f-", objects=[lax]).stderr


def test_every_overlay_is_checked():
    folders = {each.name for each in (ROOT / "deploy/kubernetes").iterdir() if each.is_dir()}
    assert folders == {"base", *OVERLAYS}


@pytest.mark.parametrize("overlay", [name for name in OVERLAYS if name != "cpu"])
def test_a_pod_has_a_card_for_each_of_its_ranks(overlay):
    objects = rendered(overlay)
    for pod in manifests.pods_of(objects):
        ranks = int(manifests.environment_of(pod, "", objects).get("SPLITFILL_LOCAL_RANKS", 1))
        cards = int(pod.container["resources"]["limits"].get("nvidia.com/gpu", 0))
        assert cards == (0 if pod.container["args"][0] == "router" else ranks)


def answers(probe, address, container):
    if "grpc" in probe:
        return is_healthy(f"{address}:{probe['grpc']['port']}", probe["grpc"].get("service", ""))
    (port,) = (each["containerPort"] for each in container["ports"] if each["name"] == probe["httpGet"]["port"])
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"http://{address}:{port}{probe['httpGet']['path']}", trust_env=False).is_success
    return False


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_each_container_runs_as_a_process_and_answers_its_probes(tiny, tmp_path, overlay):
    """Every pod gets a network namespace. The model, the device, threads and home are not the manifest's."""
    family = "deepseek" if "deepseek" in overlay else "qwen3.5-moe" if "sharded" in overlay else "llama"
    objects, model, names = rendered(overlay), tiny(family), tmp_path / "hosts"
    pods = list(manifests.pods_of(objects))
    with Network(len(pods)) as network, contextlib.ExitStack() as stack:
        placed, processes = dict(zip(network.hosts, pods, strict=True)), []
        names.write_text("".join(manifests.dns_of(objects, placed)))
        for address, pod in placed.items():
            assert pod.container["command"] == ["splitfill"]
            variables = manifests.environment_of(pod, address, objects)
            variables |= {"SPLITFILL_MODEL": model, "SPLITFILL_DEVICE": "cpu", "HOME": str(tmp_path)}
            variables["OMP_NUM_THREADS"] = "1"
            command = network.on(address, [*COMMAND, *pod.container["args"]], names)
            processes.append(stack.enter_context(running(command, variables)))

        def all_answer(probe):
            assert all(process.poll() is None for process in processes)
            return all(answers(pod.container[probe], address, pod.container) for address, pod in placed.items())

        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            wait_until(lambda probe=probe: all_answer(probe), 180)
        routers = [address for address, pod in placed.items() if pod.container["args"][0] == "router"]
        assert len(routers) == 2
        for seed, router in enumerate(routers):
            with contextlib.closing(Handle(model, f"{router}:8001", f"http://{router}:8000", SECRET["api-key"])) as one:
                ranks = [len(worker["pids"]) for worker in one.status()["workers"]]
                assert ranks == OVERLAYS[overlay]
                scores = dict.fromkeys(("prompt_scores", "output_scores"), ScoreOptions(top_k=2))
                generation = one.client.generate(oracle.random_prompt(99, seed), Sampling(max_tokens=9), **scores)
                oracle.assert_generation_matches(generation, model)
                metrics = one.http.get("/metrics").text
                assert 'splitfill_worker_waiting{address="' in metrics and "splitfill_worker_running{" in metrics
        for process in processes:
            process.terminate()
        assert [process.wait(60) for process in processes] == [0] * len(pods)
