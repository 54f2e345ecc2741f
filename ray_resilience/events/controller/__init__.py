"""Runs in the controller, the one process that writes events. It does not import ``events.cli``."""
