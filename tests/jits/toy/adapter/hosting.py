"""The toy's host code and its shortcuts."""

import inspect
import os
from dataclasses import replace

from kbundle.hooks.patching import patch
from kbundle.jits.traced import Traced, shortcut
from kbundle.model.builds import Build, hidden
from kbundle.model.encoding import digest
from kbundle.providers.captured.answers import Mode

from . import NAME, compilation_of, launcher_of, toy


def asked_for(function, options):
    """Like a real key, this one misses something: the globals that the function reads."""
    inputs = {f"the source of {function.__name__}": hidden(inspect.getsource(function))}
    inputs |= {f"the option {name}": value for name, value in options.items()}
    inputs["the rank"] = os.environ.get("RANK", 0)
    return Build.of(NAME, f"{NAME}.{function.__name__}", inputs, "the processor")


def install(artifacts):
    stock_write, stock_generate = toy.write_plan, toy.generate

    def write_plan(function, options):
        build = asked_for(function, options)
        for found in artifacts.get(build):
            return found.read("graph").decode()
        text = stock_write(function, options)
        if "open(" in text:
            artifacts.put(build.failing("it reads a file"))
        else:
            artifacts.put(build.giving(digest(text), graph=text.encode()))
        return text

    def generate(template, size):
        if artifacts.mode is Mode.OFF:
            return stock_generate(template, size)
        build = asked_for(template, {"size": size})
        if found := shortcut(artifacts, build):
            code, blocks = found[1], int(found[0].read("object"))
        else:
            kernel = toy.Kernel(template.__name__, f"{template(size)} // Hosted, for {size}.")
            kernel.place = template.__code__.co_filename, template.__code__.co_firstlineno
            traced = compilation_of(kernel, 16, {"BLOCK": size})
            wanted = replace(traced.wanted, is_traced=True)
            if not (code := artifacts.code(Traced(wanted, traced.stock))):
                return lambda x: None
            blocks = -(-64 // size)
            artifacts.put(build.giving(wanted.definitions.digest, object=b"%d" % blocks))
        assert code.launcher in (b"the launcher", None)
        return lambda x: launcher_of(code)(blocks, x, 64)

    patch(toy, write_plan=write_plan, generate=generate)
