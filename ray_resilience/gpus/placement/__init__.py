"""Runs in the process that asks for the placement group: the controller, or the caller of ``placement_group``.

Start at ``placer``. ``discovery.describe_node`` and one probe of ``reservations`` are sent to the nodes as tasks.
It may import Ray and the rest of ``gpus``.
"""
