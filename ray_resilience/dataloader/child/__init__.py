"""Runs in the fork server and in the loader workers that it forks."""
