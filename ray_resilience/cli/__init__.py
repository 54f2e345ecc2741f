"""The ``ray-resilience`` command."""

import click

from ray_resilience.cli.checkpoints import checkpoints
from ray_resilience.cli.doctor import doctor
from ray_resilience.cli.report import report


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ray-resilience")
def main() -> None:
    """Look into Ray Train runs and the machines that they use."""


main.add_command(checkpoints)
main.add_command(doctor)
main.add_command(report)
