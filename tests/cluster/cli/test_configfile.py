import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml

from actors.models.support import unsupported
from cluster.cli import launch
from cluster.cli.configfile import ConfigError, read_config
from cluster.cli.launch import LaunchError, check_application
from cluster.cli.main import RAY_DEFAULTS
from cluster.config import SHIPPED
from cluster.config.keys import hash_key
from cluster.control.embedded_redis import lock_state
from tests.servers import BIN, ROOT, free_port, write_config

HEAD = "applications:\n- name: warmfront\n  import_path: cluster.app:build\n  args:\n"
DEFAULT = ROOT / "configs" / "app.yaml"


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "app.yaml").write_text(HEAD + "".join(f"    {line}\n" for line in lines))
        return read_config(tmp_path / "app.yaml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "app.yaml").write_text(DEFAULT.read_text(), encoding, newline="\r\n")
    assert read_config(tmp_path / "app.yaml").settings == read_config(DEFAULT).settings


def test_a_second_warmfront_application_is_refused(tmp_path):
    second = "- {name: other, import_path: 'cluster.app:build', route_prefix: /other}\n"
    (tmp_path / "app.yaml").write_text(HEAD + "    release: 1\n" + second)
    with pytest.raises(ConfigError, match=r"line 6: .*only one Warmfront application"):
        read_config(tmp_path / "app.yaml")


def test_explicit_values_win_and_blank_sections_mean_defaults(read):
    lines = "shared: {replicas: 0}", "engine: {kv_cache: 20GB, threads: auto}", "tenants:", "  a:"
    settings = read(*lines, "routing:").settings
    assert settings.declared() == {"default": {}, "shared": {"replicas": 0}, "a": {}}
    assert (settings.engine.kv_cache, settings.engine.threads) == (20 * 10**9, None)


def test_keys_come_from_the_environment_or_as_hashes_and_reach_ray_hashed(read, monkeypatch):
    monkeypatch.setenv("ADMIN", "root-secret")
    config = read(
        "admin_key: env:ADMIN", f"tenants: {{a: {{api_keys: [{hash_key('k')}, secret]}}}}"
    )
    assert config.settings.admin_key == hash_key("root-secret")
    assert config.settings.tenants["a"].api_keys == [hash_key("k"), hash_key("secret")]
    assert "secret" not in str(config.serve.applications[0].args)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["modle: x"], "line 5: modle: unknown key; did you mean 'model'"),
        (["engine:", "  block_size: 0"], "line 6: engine.block_size"),
        (["engine: {kv_dtype: fp8, cache_reuse: true}"], "engine.cache_reuse: needs KV of 16 bits"),
        (["engine: {kv_blocks: 8, kv_cache: 1GB}"], "engine.kv_cache: set either"),
        (["engine: {tensor_parallel: 2, gpu_fraction: 0.5}"], "engine.gpu_fraction: must be 1"),
        (["model: a", "model: b"], "line 6: model appears twice"),
        (["model: a", "\tengine:"], "line 6"),
        (["admin_key: env:UNSET_NAME"], "UNSET_NAME is not set"),
        (["admin_key: ''"], "admin_key"),
        (["admin_key: sha256:12"], "64 hex digits"),
        (["redis_url: localhost"], "redis_url: should start with"),
        (["redis_url: rediss://localhost?ssl=true"], "redis_url: has an option"),
        (["redis_url: redis://:pass/word@localhost"], "redis_url: has a bad port"),
        (["tenant_defaults: {api_keys: [k]}"], "tenant_defaults.api_keys: unknown key"),
        (["tenant_defaults: {isolated: true}"], "tenants.default.isolated"),
        (["shared: {replicas: {min: 3, max: 2}}"], "shared.replicas.min"),
        (["tenants: {shared: {}}"], "reserved"),
        (["tenants: {Acme: {}}"], "tenants.Acme"),
        (
            ["tenants:", "  a: {api_keys: [k]}"],
            "line 6: tenants.a.api_keys: tenant keys need admin",
        ),
        (["admin_key: k", "tenants: {a: {api_keys: [k]}}"], "also in admin_key"),
        (["shared: {replicas: yes}"], "shared.replicas"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, lines, message):
    with pytest.raises(ConfigError, match=message):
        read(*lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should be a Serve config"),
        ("model: x\n", "belongs under `args`"),
        (HEAD + "  admin_key: k\n", "belongs under `args`"),
        (HEAD.replace("cluster.app", "other") + "    {}", "import_path"),
        (HEAD + "    {}\nhttp_options: {prot: 1}\n", "did you mean 'port'"),
    ],
)
def test_a_file_that_is_not_our_serve_config_is_refused(tmp_path, text, message):
    (tmp_path / "app.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_config(tmp_path / "app.yaml")


def failure_of(*words, folder):
    run = subprocess.run([BIN / "warmfront", *words], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 1
    (message,) = run.stderr.splitlines()
    return message


def test_check_passes_the_default_config_and_fails_a_missing_folder(tmp_path):
    assert b"valid" in subprocess.check_output([BIN / "warmfront", "check", DEFAULT])
    config = write_config(tmp_path, 8000, model="./nowhere")
    assert "nowhere' is not a folder" in failure_of("check", config, folder=tmp_path)


def test_serve_ends_with_one_message_when_it_cannot_start(tmp_path, monkeypatch):
    def serve(name, port):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        config = write_config(folder, port, model="nobody/nothing")
        return threads.submit(failure_of, "serve", config, folder=folder)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        lock_state(tmp_path / "locked" / ".warmfront"),
        ThreadPoolExecutor() as threads,
    ):
        port = taken.getsockname()[1]
        failures = {
            "can't read gone.yaml": threads.submit(
                failure_of, "serve", "gone.yaml", folder=tmp_path
            ),
            "'nobody/nothing' is not a folder": serve("plain", free_port()),
            f"port {port}": serve("taken", port),
            "in use by another": serve("locked", free_port()),
        }
        for expected, failure in failures.items():
            assert expected in failure.result()
    assert "no Warmfront" in failure_of(
        "status", "--url", f"http://127.0.0.1:{port}", folder=tmp_path
    )


def test_a_failed_replica_ends_the_start_once_serve_gives_up_or_the_model_is_refused():
    def check(status, error):
        replica = SimpleNamespace(message=f"A replica failed to start. Error:\nTraceback\n{error}")
        pool = SimpleNamespace(status=status, message="", deployments={"Replica": replica})
        check_application("warmfront-pool-acme", pool)

    check("DEPLOYING", "OSError: a hiccup")
    with pytest.raises(LaunchError, match=r"^pool acme failed: OSError: a hiccup$"):
        check("DEPLOY_FAILED", "OSError: a hiccup")
    with pytest.raises(LaunchError, match="it is odd"):
        check("DEPLOYING", unsupported(SimpleNamespace(model_type="llama"), "it is odd"))


def test_the_configs_for_deployment_are_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMFRONT_ADMIN_KEY", "secret")
    monkeypatch.setenv("WARMFRONT_METRICS_KEY", "another")
    monkeypatch.setenv("WARMFRONT_REDIS_URL", "redis://localhost")
    service = yaml.safe_load((SHIPPED / "rayservice.yaml").read_text())
    (tmp_path / "inner.yaml").write_text(service["spec"]["serveConfigV2"])
    for path in tmp_path / "inner.yaml", SHIPPED / "multi-gpu.yaml", SHIPPED / "container.yaml":
        assert read_config(path).settings.admin_key, "since it listens on every interface"


def test_the_deployment_guide_and_the_image_set_what_the_command_sets():
    for name in "docs/deployment.md", "Dockerfile":
        text = (SHIPPED.parent / name).read_text()
        assert all(f"{key}={value}" in text for key, value in RAY_DEFAULTS.items()), name


def test_a_start_waits_for_its_metrics_port_and_names_one_that_stays_taken(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as agent:
        port, clock = agent.getsockname()[1], SimpleNamespace(sleep=lambda _: None)
        monkeypatch.setattr(launch, "time", clock)
        with pytest.raises(LaunchError, match=f"port {port} .* --metrics-port"):
            launch._wait_for_metrics_port(port)
        clock.sleep = lambda _: agent.close()
        launch._wait_for_metrics_port(port)
    assert capsys.readouterr().err.count("Waiting for the metrics port") == 2
