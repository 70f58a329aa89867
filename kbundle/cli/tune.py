"""The command that races candidates, and that edits the record of their winners."""

from pathlib import Path
from typing import Any

import click

from kbundle.cli import options
from kbundle.model.errors import UsageError


@click.command(cls=options.WithProgram)
@options.recipe
@options.workloads
@options.budget
@click.option(
    "--patience",
    type=options.Seconds(),
    default=20,
    show_default=True,
    help="Seconds after which a candidate counts as hung.",
)
@click.option("--retune", is_flag=True, help="Race again the buckets that have a winner.")
@click.option(
    "--merge", type=options.PATH, multiple=True, help="Add another tuning file. Repeatable."
)
@click.option("--clean", is_flag=True, help="Drop the results that the recipe can no longer use.")
@click.option("--import", "cache", type=options.PATH, help="Take a Kernel Tuner cache's winner.")
@click.option("--kernel", metavar="NAME", help="With --import: the kernel that was measured.")
@click.option("--bucket", multiple=True, metavar="V,...", help="With --import: `tune_by` values.")
@click.option("--param", multiple=True, metavar="NAME=V", help="With --import: a `params` value.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="With --import: map a name.")
@click.option("--device", metavar="NAME", help="With --import: the card, if not the cache's own.")
@options.reporting
def tune(
    recipe: Path,
    budget: float,
    patience: float,
    merge: tuple[Path, ...],
    clean: bool,
    cache: Path | None,
    kernel: str | None,
    bucket: tuple[str, ...],
    param: tuple[str, ...],
    rename: tuple[str, ...],
    device: str | None,
    **rest: Any,
) -> object:
    """Race the candidates on a GPU, and record the winners.

    They go into tuning.json, which you commit. --merge, --clean and --import need no GPU.
    """
    from kbundle.pipeline import tuning_file
    from kbundle.tuning.kernel_tuner import Import

    if sum(map(bool, (merge, clean, cache))) > 1:
        raise UsageError("--merge, --clean and --import exclude each other.", "Give only one.")
    if (merge or clean or cache) and (rest["retune"] or rest["names"] or rest["command"]):
        raise UsageError(
            "--merge, --clean and --import run no workload and race nothing.",
            "Leave out --retune, --workload and any command.",
        )
    if not cache and (kernel or bucket or param or rename or device):
        raise UsageError(
            "--kernel, --bucket, --param, --rename and --device go with --import.",
            "Add --import with Kernel Tuner's cache file, or leave them out.",
        )
    parsed = options.read_recipe(recipe)
    if merge:
        return tuning_file.merge(parsed, merge)
    if clean:
        return tuning_file.clean(parsed)
    if cache:
        if not kernel:
            raise UsageError("--import needs --kernel.", "Name the kernel that was measured.")
        params, renames = options.pairs("--param", param), options.pairs("--rename", rename)
        return tuning_file.import_winner(
            parsed, Import(cache, kernel, bucket, params, renames, device)
        )
    from kbundle.pipeline.tune import tune
    from kbundle.tuning.limits import Limits

    return tune(parsed, limits=Limits(budget, patience), **rest)
