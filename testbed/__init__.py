"""Local clusters, faulty stores and small jobs for the tests, the demo and the benchmarks. Not shipped."""
