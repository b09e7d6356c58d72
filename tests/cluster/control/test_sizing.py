from unittest.mock import Mock

import pytest

from cluster.config import Settings
from cluster.control.sizing import Hardware, allot, pool_ranges, pool_targets
from cluster.pools.fleet import Fleet, Pool
from cluster.tenants.records import apply_config
from cluster.tenants.registry import Registry

GPUS = [{"CPU": 16, "GPU": 4}, {"CPU": 16, "GPU": 2}, {"CPU": 4}]
ACME = {"tenants": {"acme": {"replicas": 2}, "off": {"replicas": 3, "enabled": False}}}


def plan(nodes, args):
    settings = Settings.parse(args)
    hardware = Hardware.of(settings.engine.settings, nodes)
    registry = Registry(None, "", apply_config({}, settings.declared()), {})
    targets = pool_targets(pool_ranges(registry), {}, hardware)
    return targets, hardware.shortage(targets)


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
    fleet = Fleet(None, Registry(None, "", apply_config({}, declared), {}), None, None)
    assert fleet.can_serve("default") == ready


@pytest.mark.parametrize(("ranks", "room"), [(2, 3), (3, 1), (4, 1), (6, 0)])
def test_a_replica_takes_a_gpu_for_each_rank_on_one_node(ranks, room):
    hardware = Hardware.of(
        Settings.parse({"engine": {"tensor_parallel": ranks}}).engine.settings, GPUS
    )
    assert (hardware.needs, hardware.room) == ({"CPU": ranks / 4, "GPU": ranks}, room)


def test_a_shortage_names_the_resource():
    targets, shortage = plan([{"CPU": 8, "GPU": 2}], ACME)
    assert targets["shared"] == 1
    assert "room for 2 replicas of 0.25 CPU and 1 GPU each, and the pools want 3" in shortage


def test_pools_keep_what_they_have_and_share_the_room_that_is_left():
    targets = {"shared": 1, "a": 100, "b": 100}
    assert allot(targets, {}, {"shared": 3}, room=7) == {"shared": 1, "a": 3, "b": 3}
    assert allot(targets, {}, {"shared": 1, "a": 5}, room=7) == {"shared": 1, "a": 5, "b": 1}


def test_one_pools_growth_gives_way_to_anothers_minimum():
    minimums = {"grown": 1, "new": 3}
    assert allot({"grown": 4, "new": 3}, minimums, {"grown": 4}, room=4) == minimums


@pytest.mark.parametrize(("kinds", "chosen"), [("aab", "a"), ("ab", "b"), ("abb", "b")])
def test_a_changing_pool_serves_the_model_of_most_replicas_or_else_the_newer(kinds, chosen):
    pool = Pool("shared", None)
    for kind in kinds:
        pool.add(Mock(**{"model.info.fingerprint": kind}))
    assert pool.model().info.fingerprint == chosen
