import pytest
import torch


def pytest_collection_modifyitems(config, items):
    """Tests of the `cuda` backend are left out where there is no GPU."""
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]


pytest.register_assert_rewrite("tests.cases")
