"""The RayService, the image and the Serve config agree with each other, and with Ray."""

import re
import tomllib
from pathlib import PurePosixPath

import pytest
import yaml
from packaging.requirements import Requirement
from ray._private import ray_constants

from cluster.cli.configfile import read_config
from cluster.config import SHIPPED

SERVICE = yaml.safe_load((SHIPPED / "rayservice.yaml").read_text())["spec"]
CLUSTER = SERVICE["rayClusterConfig"]
HEAD = CLUSTER["headGroupSpec"]["template"]["spec"]
WORKERS = [group["template"]["spec"] for group in CLUSTER["workerGroupSpecs"]]
PODS = [HEAD, *WORKERS]
DOCKERFILE = (SHIPPED.parent / "Dockerfile").read_text()
PROJECT = tomllib.loads((SHIPPED.parent / "pyproject.toml").read_text())["project"]
RAY_DRAIN = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in re.findall(r"env:(WARMFRONT_\w+)", SERVICE["serveConfigV2"]):
        monkeypatch.setenv(name, f"unix://{tmp_path}/redis" if name.endswith("URL") else name)
    (tmp_path / "serve.yaml").write_text(SERVICE["serveConfigV2"])
    return read_config(tmp_path / "serve.yaml")


def container(pod):
    return pod["containers"][0]


def environment(pod):
    return {each["name"]: each.get("value", each) for each in container(pod)["env"]}


def volume_at(pod, path):
    mounts = {PurePosixPath(m["mountPath"]): m["name"] for m in container(pod)["volumeMounts"]}
    return next(each for each in pod["volumes"] if each["name"] == mounts[PurePosixPath(path)])


def test_a_pod_outlives_rays_drain_and_a_workers_drain_outlasts_its_requests(config):
    assert hasattr(ray_constants, RAY_DRAIN), "Ray no longer reads it"
    for pod in PODS:
        assert float(environment(pod)[RAY_DRAIN]) < pod["terminationGracePeriodSeconds"]
    for pod in WORKERS:
        assert config.settings.drain_timeout < float(environment(pod)[RAY_DRAIN])


def test_kuberay_starts_and_probes_each_pod_itself(config):
    """A shell of ours before `ray start` could keep SIGTERM from it."""
    assert config.serve.proxy_location == "EveryNode" and " wget" in DOCKERFILE
    for own in map(container, PODS):
        assert own.keys().isdisjoint({"command", "args", "livenessProbe", "readinessProbe"})
        assert {"name": "serve", "containerPort": config.serve.http_options.port} in own["ports"]


def test_pods_share_files_and_models_and_keep_the_rest_to_themselves(config):
    state = config.settings.state_dir
    for pod in PODS:
        assert "emptyDir" in volume_at(pod, state)
        for path in state / "files", environment(HEAD)["HF_HUB_CACHE"]:
            claim = volume_at(pod, path)["persistentVolumeClaim"]
            assert claim == volume_at(HEAD, path)["persistentVolumeClaim"]


def test_every_pod_has_the_same_code_user_and_secrets():
    image = container(HEAD)["image"]
    assert re.search(r":[\w.-]+$", image) and not image.endswith(":latest")
    assert "secretKeyRef" in environment(HEAD)["HF_TOKEN"]["valueFrom"]
    for pod in PODS:
        assert container(pod)["image"] == image
        assert container(pod)["envFrom"] == container(HEAD)["envFrom"]
        assert environment(pod) | {RAY_DRAIN: ""} == environment(HEAD) | {RAY_DRAIN: ""}
        assert f"\nUSER {pod['securityContext']['runAsUser']}\n" in DOCKERFILE


def test_one_cluster_runs_at_a_time_and_each_door_has_a_key(config):
    assert SERVICE["upgradeStrategy"] == {"type": "None"}
    assert CLUSTER["authOptions"] == {"mode": "token"}
    assert config.settings.admin_key and config.settings.metrics_key and config.settings.redis_url


def test_the_workers_have_room_for_the_shared_pool(config):
    (group,), (pod,) = CLUSTER["workerGroupSpecs"], WORKERS
    limits, engine = container(pod)["resources"]["limits"], config.settings.engine.settings
    each, wanted = limits["nvidia.com/gpu"] // engine.tensor_parallel, config.settings.shared
    assert group["minReplicas"] * each >= wanted.replicas.min
    assert group["maxReplicas"] * each >= wanted.replicas.max
    assert 2 * each * engine.host_cache <= int(limits["memory"].removesuffix("Gi")) << 30


def test_the_service_names_the_ray_that_the_image_installs():
    (ray,) = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "ray")
    assert CLUSTER["rayVersion"] in ray.specifier


def test_the_image_finds_the_hosts_driver_and_claims_no_gpu():
    assert re.search(r"LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64", DOCKERFILE)
    assert "NVIDIA_DRIVER_CAPABILITIES=compute,utility" in DOCKERFILE
    assert "NVIDIA_VISIBLE_DEVICES=" not in DOCKERFILE


def test_the_image_gets_all_that_the_package_is_built_from():
    kept = re.findall(r"^!(.+)$", (SHIPPED.parent / ".dockerignore").read_text(), re.MULTILINE)
    assert {"actors", "cache", "cluster", "configs", "pyproject.toml", PROJECT["readme"]} <= {*kept}
    assert "warmfront[otel]" in DOCKERFILE and "otel" in PROJECT["optional-dependencies"]
