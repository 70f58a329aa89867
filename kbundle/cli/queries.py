"""The commands that look at bundles and machines."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from kbundle.cli import options
from kbundle.model.errors import Error, SpellingError, UsageError
from kbundle.system.progress import Progress

_BESIDE_BUNDLE = Path("-")


@contextmanager
def _wrapping_errors() -> Iterator[None]:
    """Fit an error's message into the report's width. Its JSON keeps the unbroken lines."""
    try:
        yield
    except Error as error:
        from kbundle.cli.render.columns import WIDTH, wrapped

        lines = []
        for line in str(error).splitlines():
            indent = "  " if line.startswith(" ") else ""
            lines += wrapped(line, WIDTH - len("error: "), indent, hanging=2 * indent)
        error.args = ("\n".join(lines),)
        raise


@click.command()
@options.bundle
@click.argument("name", required=False)
@click.option("--all", "everything", is_flag=True, help="List every kernel, graph and build.")
@click.option(
    "--html",
    type=options.PATH,
    is_flag=False,
    flag_value=_BESIDE_BUNDLE,
    metavar="[FILE]",
    help="Also write a self-contained page.  [default: BUNDLE.html]",
)
@options.reporting
@_wrapping_errors()
def inspect(
    bundle: Path, name: str | None, everything: bool, html: Path | None, progress: Progress
) -> object:
    """Sum up what a bundle holds, and what it leaves out.

    With NAME, show the details of each kernel, graph and build whose name contains it.
    """
    from kbundle.pipeline.inspection import inspect, narrowed

    report = whole = inspect(bundle)
    if name is not None or everything:
        report = narrowed(whole, bundle, name or "")
    if html:
        from kbundle.cli.page import write_page

        page = bundle.with_name(f"{bundle.name}.html") if html == _BESIDE_BUNDLE else html
        write_page(whole, page)
        progress.log(f"Wrote {page}")
    return report


@click.command()
@options.bundle
@click.argument("kernel")
@options.reporting
@_wrapping_errors()
def why(bundle: Path, kernel: str, progress: Progress) -> object:
    """Say which workloads or rules keep each candidate of a kernel.

    KERNEL is any part of the name of a kernel, graph or build.
    """
    from kbundle.pipeline.why import why

    return why(bundle, kernel)


@click.command()
@click.argument("old", type=options.PATH)
@click.argument("new", type=options.PATH)
@click.option("--markdown", is_flag=True, help="Print it for a pull request.")
@options.reporting
def diff(old: Path, new: Path, progress: Progress) -> object:
    """Show what changed between two bundles."""
    from kbundle.pipeline.diff import diff

    return diff(old, new)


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
@click.option("--patches", is_flag=True, help="Also list what capture replaces in other packages.")
@options.reporting
def doctor(bundle: Path | None, patches: bool, progress: Progress) -> object:
    """Report the driver, GPUs and compilers, and whether BUNDLE runs here."""
    from kbundle.pipeline.doctor import doctor

    return doctor(bundle, patches=patches)


@click.group()
def cache() -> None:
    """Show or shrink the compile cache.

    KBUNDLE_CACHE names its folder, and KBUNDLE_CACHE_SIZE its limit.
    """


@cache.command()
@options.reporting
def info(progress: Progress) -> object:
    """Show its folder, size and limit."""
    from kbundle.pipeline.cache import cache

    return cache()


@cache.command()
@click.option("--max-size", metavar="SIZE", help="Such as 500MB.  [default: the cache's limit]")
@options.reporting
def gc(max_size: str | None, progress: Progress) -> object:
    """Remove the least recently used entries beyond a size."""
    from kbundle.model.sizes import parse_size
    from kbundle.pipeline.cache import cache

    try:
        limit = None if max_size is None else parse_size(max_size)
    except SpellingError as error:
        raise UsageError(f"--max-size: {error.cause}", error.fix) from None
    return cache(limit, collect=True)


@cache.command()
@options.reporting
def clear(progress: Progress) -> object:
    """Remove every entry."""
    from kbundle.pipeline.cache import cache

    return cache(0, collect=True)


COMMANDS = (inspect, why, diff, verify, extract, doctor, cache)
