"""Runs in Ray Train's controller. ``callback`` and ``backend`` take Ray's hooks, and ``run`` acts on them."""
