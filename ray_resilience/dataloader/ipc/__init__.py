"""What travels between a loader and its workers. Runs on both sides."""
