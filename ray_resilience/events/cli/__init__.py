"""Runs in ``ray-resilience report``: reads the event log and sums up its time. It imports neither Ray nor torch."""
