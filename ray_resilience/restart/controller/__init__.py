"""Runs in the controller."""
