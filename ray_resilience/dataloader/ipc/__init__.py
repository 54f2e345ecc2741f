"""What travels between a loader and its workers. Runs on both sides, so it imports neither side, nor Ray."""
