"""Runs as a program's `nvcc` or `ninja`. It serves hits itself, and hands other calls on."""

from __future__ import annotations

import gc
import marshal
import os
import sys
import time

from kbundle.system import tally
from kbundle.system.entries import Entries
from kbundle.toolkit.request import of_call
from kbundle.toolkit.shelf import Product, Shelf
from kbundle.toolkit.uncapturable import Uncapturable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kbundle.toolkit.request import Request

SETTINGS, SERVED = "settings", "served"


class Call:
    """One call of a stand-in.

    Its arguments are the toolkit's folder, the tool, the tool's script, and then those that the
    program gave.
    """

    def __init__(self) -> None:
        self.home, self.tool, self.script, *self.arguments = sys.argv[1:]
        with open(os.path.join(self.home, SETTINGS), "rb") as file:
            self.settings: dict[str, Any] = marshal.load(file)
        self.shelf = Shelf(Entries(self.settings["entries"]), self.home)
        self.toolkits = [self.home, *self.settings["toolkits"]]

    def request(self) -> Request | None:
        return of_call(self.tool, self.script, self.arguments, self.toolkits)

    def serve(self, request: Request, product: Product) -> None:
        try:
            product.deliver(request)
        except OSError as error:
            sys.exit(f"kbundle: cannot write {request.outputs[0]}: {error.strerror}.")
        os.write(2, product.log)
        tally.count("nvcc", "hit")
        tally.count("nvcc", "serving", time.process_time())
        if self.settings["is_checked"]:
            with open(os.path.join(self.home, SERVED), "a") as file:
                file.write(f"{request.key}\n")


def main() -> None:
    gc.disable()  # A hit loads a record for each of thousands of headers, and then exits.
    call = Call()
    try:
        request = call.request()
    except Uncapturable:
        request = None
    if request and (product := call.shelf.find(request)):
        call.serve(request, product)
        os._exit(0)
    import site

    gc.enable()
    site.main()
    sys.path += [folder for folder in call.settings["path"] if folder not in sys.path]
    __import__(call.settings["otherwise"], fromlist=["answer"]).answer(call)
