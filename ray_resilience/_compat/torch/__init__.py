"""torch's private names, for workers and loader processes. Nothing here imports Ray."""
