"""Looks at the spares of the runs in this cluster, from any of its processes."""

import pickle

from ray_resilience._compat.ray import spares as ray_spares
from ray_resilience.restart.protocol import PREFIX, Keys, Order
from testbed.cluster import wait_until


def generations() -> dict[Keys, Order]:
    """Return those that have not been handed over to an attempt."""
    orders = {key: ray_spares.get(key) for key in ray_spares.keys_below(PREFIX) if key.endswith("/order")}
    found = {Keys(key.removesuffix("/order")): pickle.loads(order) for key, order in orders.items() if order}
    return {keys: order for keys, order in found.items() if not ray_spares.has_ended(order.controller_id)}


def ready(helpers: bool = False) -> list[int]:
    """Return the process ids of the workers' spares that wait, or of the helper actors' ones."""
    chosen = [keys for keys, order in generations().items() if (order.imports is None) == helpers]
    ends = [key.rpartition("/")[2] for keys in chosen for key in ray_spares.keys_below(keys.reports)]
    return [int(end) for end in ends if end.isdigit()]


def wait_for(count: int, timeout_s: float = 200) -> list[int]:
    """Wait until that many spares are ready, and none is about to replace them."""
    wait_until(lambda: len(generations()) == 2 and len(ready()) >= count and ready(helpers=True), timeout_s)
    return ready()
