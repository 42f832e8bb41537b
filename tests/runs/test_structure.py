"""What keeps the source readable: no cycle of imports, and private APIs that are still there."""

from graphlib import TopologicalSorter

import grimp

from tests.support.processes import ROOT


def test_no_module_imports_itself_through_others():
    """Imports inside functions and under TYPE_CHECKING count too. A cycle raises."""
    graph = grimp.build_graph("conf", "flows", "stages", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("stages.batch") < order.index("flows.runtime.loop") < order.index("flows.ppo")


def test_a_loose_file_in_flows_is_a_short_command():
    for file in set((ROOT / "flows").glob("*.py")) - {ROOT / "flows" / "__init__.py"}:
        text = file.read_text()
        assert 'if __name__ == "__main__":' in text, file
        assert text.count("\n") < 30, file


def test_prefects_services_still_have_what_is_used_of_them():
    """See flows/ui/prefect_internals.py."""
    from prefect._internal.concurrency.services import QueueService, _active_services

    class Idle(QueueService):
        async def _handle(self, item):
            pass

    service = Idle.instance()
    assert service in _active_services
    assert (service._stopped, list(service._queue.queue), bool(service._queue.mutex)) == (False, [], True)
    service._drain().result(60)
    assert service._stopped


def test_ray_still_has_what_is_used_to_find_an_autoscaler():
    """See flows/cluster/autoscaler.py."""
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.autoscaler.v2.schema import NodeInfo
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    assert all(map(callable, (get_cluster_status, is_autoscaler_v2, _internal_kv_get)))
    assert isinstance(DEBUG_AUTOSCALING_STATUS, str)
    assert "ray_node_type_name" in NodeInfo.__annotations__
