"""One module per case of cases.yaml. Each has ``run(bench, **parameters)``, which yields figures and checks."""
