from ray_resilience.cli import main

main(prog_name="ray-resilience")
