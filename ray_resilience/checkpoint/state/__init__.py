"""Only an import path that stored pickles name. The code is in ``checkpoint/worker/state/``."""
