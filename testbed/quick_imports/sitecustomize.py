"""On the PYTHONPATH of test clusters. Their short-lived processes would spend a sixth of their imports collecting."""

import gc

gc.set_threshold(200_000)
