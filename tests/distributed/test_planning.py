import pytest

from pnps.distributed.cluster import ActorPlan, plan_actors
from pnps.distributed.mapping import plan_batches
from pnps.errors import PnpsError

MIXED_NODES = [{"CPU": 8.0}, {"CPU": 48.0, "GPU": 4.0}, {"CPU": 16.0, "GPU": 1.0}, {"memory": 1e9}]


def test_each_gpu_gets_an_actor_with_the_minimum_cpus_per_gpu():
    assert (
        plan_actors(MIXED_NODES, "auto") == plan_actors(MIXED_NODES, "cuda") == ActorPlan(5, 12, 1)
    )
    assert plan_actors([{"CPU": 2.0, "GPU": 4.0}], "auto") == ActorPlan(2, 1, 1)


def test_without_gpus_each_core_gets_an_actor():
    assert plan_actors(MIXED_NODES, "cpu") == ActorPlan(72)
    assert plan_actors(MIXED_NODES[:1], "auto") == ActorPlan(8)


@pytest.mark.parametrize(
    ("nodes", "device"), [(MIXED_NODES[:1], "cuda"), (MIXED_NODES[3:], "auto")]
)
def test_cluster_without_resources_is_rejected(nodes, device):
    with pytest.raises(PnpsError, match="No node"):
        plan_actors(nodes, device)


@pytest.mark.parametrize("count", [0, 1, 5, 1000, 100_003])
def test_batches_partition_the_items_and_shrink(count):
    parts = [range(count)[part] for part in plan_batches(count, 3, 4, 512)]
    assert [item for part in parts for item in part] == list(range(count))
    assert all(len(part) <= 512 for part in parts) and all(len(part) <= 4 for part in parts[-3:])
