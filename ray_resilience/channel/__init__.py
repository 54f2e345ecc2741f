"""Messages between the workers and the controller, carried by Ray's own actors.

Any thread may use them: they touch neither ``ray.train.report`` nor a process group.
"""

from ray_resilience.channel.controller import Switchboard
from ray_resilience.channel.wire import OneEach
from ray_resilience.channel.worker import Channel

__all__ = ["Channel", "OneEach", "Switchboard"]
