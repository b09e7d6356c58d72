from unittest.mock import Mock

import pytest

from actors.config import EngineSettings
from cluster.config import Settings
from cluster.control.hardware import Hardware, threads_of
from cluster.control.sizing import allot, hardware_for, pool_ranges, pool_targets
from cluster.pools.fleet import Fleet, Pool
from cluster.tenants.records import apply_config
from cluster.tenants.registry import Registry

GPUS = [{"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 2}, {"CPU": 4}]
ACME = {"tenants": {"acme": {"replicas": 2}, "off": {"replicas": 3, "enabled": False}}}


def plan(nodes, args, failed=()):
    settings = Settings.parse(args)
    records = apply_config({}, settings.declared())
    registry = Registry(None, "", records, {}, settings.default_model())
    hardware = hardware_for(registry.models, nodes)
    targets = pool_targets(pool_ranges(registry), {}, hardware, failed)
    return targets, hardware.shortage(targets)


def room_for(replicas):
    return lambda sizes: sum(sizes.values()) <= replicas


@pytest.mark.parametrize(
    ("nodes", "args", "shared"),
    [
        ([{"CPU": 2}], {}, 2),
        (GPUS, {}, 4),
        (GPUS, {"engine": {"gpu_fraction": 0.4}}, 10),
        (GPUS, {"engine": {"device": "cpu"}}, 2),
        (GPUS, {"shared": {"replicas": 0}}, 0),
    ],
)
def test_the_shared_pool_takes_what_the_tenants_leave(nodes, args, shared):
    assert plan(nodes, ACME | args) == ({"shared": shared, "acme": 2}, None)


@pytest.mark.parametrize(
    ("replicas", "ready"), [({"min": 0, "max": 1}, True), ({"min": 1, "max": 2}, False), (0, False)]
)
def test_with_no_replica_a_tenant_can_be_served_only_by_a_pool_that_its_request_starts(
    replicas, ready
):
    declared = Settings.parse({"shared": {"replicas": replicas}}).declared()
    fleet = Fleet(Registry(None, "", apply_config({}, declared), {}), None, None)
    assert fleet.can_serve("default") == ready


@pytest.mark.parametrize(("ranks", "room"), [(2, 3), (3, 1), (4, 1), (6, 0)])
def test_a_replica_takes_a_gpu_for_each_rank_on_one_node(ranks, room):
    hardware = Hardware(GPUS, {"": EngineSettings(tensor_parallel=ranks)})
    assert hardware.needs("").resources == {"CPU": ranks / 4, "GPU": ranks}
    assert hardware.room("") == room


def test_each_model_has_its_own_pools():
    models = {"org/a": {"model": "org/a"}, "b": {"model": "org/b", "prefill_replicas": 1}}
    models["c"] = {"model": "org/c", "replicas": {"min": 0, "max": 3}}
    tenants = {"acme": {"models": {"b": {"replicas": 2}, "c": {"replicas": 0}}}}
    assert plan([{"CPU": 2}], {"models": models, "tenants": tenants})[0] == {
        "shared": 2,
        "org/a/shared": 1,
        "b/shared": 1,
        "b/shared.prefill": 1,
        "b/acme": 2,
        "c/shared": 0,
    }


@pytest.mark.parametrize(
    ("engines", "failed", "shared"),
    [
        ([{"gpu_fraction": 0.5}, {"gpu_fraction": 0.25}, {"gpu_fraction": 0.25}], [], 5),
        ([{"gpu_fraction": 0.6}, {"gpu_fraction": 0.6}], [], 4),
        ([{"tensor_parallel": 4}, {"device": "cpu"}], [], 2),
        ([{"tensor_parallel": 4}, {}], ["m0/shared"], 5),
    ],
)
def test_the_shared_pool_takes_the_gpus_that_other_models_leave(engines, failed, shared):
    models = {f"m{n}": {"model": "org/m", "engine": engine} for n, engine in enumerate(engines)}
    assert plan(GPUS, {"models": models}, failed)[0]["shared"] == shared


def test_unequal_replicas_fit_only_if_each_finds_its_gpus_on_one_node():
    engines = {"three": EngineSettings(tensor_parallel=3), "part": EngineSettings(gpu_fraction=0.6)}
    hardware = Hardware(GPUS, engines)
    assert hardware.fits({"three/shared": 1, "part/shared": 2, "part/acme": 1})
    assert not hardware.fits({"three/shared": 1, "part/shared": 4})
    assert hardware.shortage({"three/shared": 2, "part/shared": 1}).endswith(
        "1 of 0.25 CPU and 0.6 GPU, 2 of 0.75 CPU and 3 GPU"
    )


@pytest.mark.parametrize(
    ("ranks", "fixed", "automatic", "threads"),
    [(1, 0, 2, 8), (1, 0, 0, 16), (2, 0, 4, 8), (1, 12, 2, 2), (1, 40, 2, 1)],
)
def test_automatic_threads_share_the_cores_that_are_not_spoken_for(
    ranks, fixed, automatic, threads
):
    assert threads_of(ranks, 16, 16, fixed, automatic) == threads


def test_a_shortage_names_the_resource():
    targets, shortage = plan([{"CPU": 8, "GPU": 2}], ACME)
    assert targets["shared"] == 1
    assert "room for 2 replicas of 0.25 CPU and 1 GPU each, and the pools want 3" in shortage


def test_pools_keep_what_they_have_and_share_the_room_that_is_left():
    targets = {"shared": 1, "a": 100, "b": 100}
    assert allot(targets, {}, {"shared": 3}, room_for(7)) == {"shared": 1, "a": 3, "b": 3}
    assert allot(targets, {}, {"shared": 1, "a": 5}, room_for(7)) == {"shared": 1, "a": 5, "b": 1}


def test_one_pools_growth_gives_way_to_anothers_minimum():
    minimums = {"grown": 1, "new": 3}
    assert allot({"grown": 4, "new": 3}, minimums, {"grown": 4}, room_for(4)) == minimums


@pytest.mark.parametrize(("kinds", "chosen"), [("aab", "a"), ("ab", "b"), ("abb", "b")])
def test_a_changing_pool_serves_the_model_of_most_replicas_or_else_the_newer(kinds, chosen):
    pool = Pool("shared", None)
    for kind in kinds:
        pool.add(Mock(**{"model.info.fingerprint": kind}))
    assert pool.model().info.fingerprint == chosen
