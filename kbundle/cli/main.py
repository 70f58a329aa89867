"""The `kbundle` command. Commands import what they need as they run, so that `--help` is quick."""

import click

import kbundle
from kbundle.cli import queries, run, stages, tune


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(kbundle.__version__, prog_name="kbundle")
def main() -> None:
    """Ship only the GPU kernels that your workload launches.

    \b
    A Triton program:  kbundle init --device h100 -- python train.py && kbundle ship
    A CUDA example:    kbundle init demo && kbundle ship demo
    """


for command in (*stages.COMMANDS, run.run, tune.tune, *queries.COMMANDS):
    main.add_command(command)
