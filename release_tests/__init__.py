"""Benchmarks and long fault tests, beside stock Ray. ``make release`` runs them; see docs/benchmarks.md."""
