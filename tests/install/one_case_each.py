"""A pytest plugin that keeps one case of each test on each implementation.

Another version of JAX breaks a feature rather than one of its shapes, and `make test` has run them
all. The draw is seeded by JAX's version, so that the jobs try different cases.
"""

import collections
import random

import jax
import pytest


@pytest.hookimpl(trylast=True)  # After `-k` has had its say.
def pytest_collection_modifyitems(config, items):
    groups = collections.defaultdict(list)
    for item in items:
        options = item.callspec.params if hasattr(item, "callspec") else {}
        groups[item.nodeid.partition("[")[0], options.get("implementation")].append(item)
    kept = {random.Random(f"{jax.__version__}{key}").choice(groups[key]) for key in groups}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
