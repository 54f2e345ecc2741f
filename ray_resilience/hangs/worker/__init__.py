"""Runs in each worker, beside the training thread. Only ``probe`` imports Ray, and nothing imports the controller."""
