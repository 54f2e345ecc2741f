"""Runs on the machine whose GPUs it reads: in a task, a worker or the doctor. It imports neither Ray nor torch."""
