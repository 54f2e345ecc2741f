"""What needs a GPU. ``python -m tests.gpu`` runs all of it. Only ``ray_jobs`` needs Ray, and only ``test_*`` pytest."""
