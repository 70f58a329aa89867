"""Unpacks a bundle's builds onto the shelf, from which the stand-ins serve them."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Build
from kbundle.model.errors import Error
from kbundle.providers.captured.options import ServeOptions
from kbundle.toolkit import loading
from kbundle.toolkit.building import TOOL, product_of
from kbundle.toolkit.portable import installed
from kbundle.toolkit.roots import PACKAGES
from kbundle.toolkit.shelf import Shelf
from kbundle.toolkit.uncapturable import Uncapturable


def products(builds: Iterable[Build]) -> list[Build]:
    """Those that hold what nvcc or ninja made."""
    return [b for b in builds if b.tool == TOOL and b.files]


def servable(options: ServeOptions, bundle: Bundle) -> Iterator[Build]:
    """The files that a build read hold it to the program's Python and torch, whichever they are."""
    for build in products(bundle.builds):
        needs = {k: v for k, v in build.environment.items() if k not in loading.PYTHON_NEEDS}
        is_allowed = options.covers(build.name) and (options.host_code or not build.needs_consent)
        if is_allowed and not loading.unmet(needs):
            yield build


def stock(shelf: Shelf, builds: Iterable[Build]) -> None:
    for build in builds:
        shelf.put(build.key, product_of(build))


def stock_ahead(shelf: Shelf, served: Iterable[ServeOptions]) -> None:
    """Unpack everything, and digest the installed headers, while the program is still importing.

    This only saves time. A stand-in does for itself whatever is not done, and reports any fault.
    """
    for options in served:
        with suppress(Error):
            if isinstance(bundle := options.open(is_here=False), Bundle):
                stock(shelf, builds := [*servable(options, bundle)])
                reads = (json.loads(text) for text in {build.read("manifest") for build in builds})
                for label in {label for each in reads for label in each["files"]}:
                    with suppress(Uncapturable):
                        if label.startswith(PACKAGES):
                            shelf.states.of(installed(label))
    shelf.states.save()


if __name__ == "__main__":
    from kbundle.compiler.cache import Cache

    home, folder, served = sys.argv[1:]
    cache = Cache(Path(folder), Cache.default().limit)
    stock_ahead(Shelf(cache, home), (ServeOptions(*fields) for fields in json.loads(served)))
    cache.tidy(eager=True)
