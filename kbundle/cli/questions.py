"""The commands that look at bundles and machines."""

from pathlib import Path

import click

from kbundle.cli import options
from kbundle.model.progress import Progress


@click.command()
@options.bundle
@options.reporting
def inspect(bundle: Path, progress: Progress) -> object:
    """List a bundle's candidates and sizes."""
    from kbundle.pipeline.inspection import inspect

    return inspect(bundle)


@click.command()
@options.bundle
@options.reporting
def verify(bundle: Path, progress: Progress) -> object:
    """Check every byte of a bundle."""
    from kbundle.pipeline.inspection import verify

    return verify(bundle)


@click.command()
@options.bundle
@click.argument("folder", metavar="DIR", type=options.PATH)
@options.reporting
def extract(bundle: Path, folder: Path, progress: Progress) -> object:
    """Write a bundle's modules as cubin files."""
    from kbundle.pipeline.inspection import extract

    return extract(bundle, folder)


@click.command()
@click.argument("bundle", type=options.PATH, required=False)
@options.reporting
def doctor(bundle: Path | None, progress: Progress) -> object:
    """Report the driver, GPUs and compilers, and whether BUNDLE runs here."""
    from kbundle.pipeline.doctor import doctor

    return doctor(bundle)


COMMANDS = (inspect, verify, extract, doctor)
