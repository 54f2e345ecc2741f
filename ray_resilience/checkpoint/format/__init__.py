"""What is stored, and how to read it. Runs in every process, and imports neither Ray nor torch."""
