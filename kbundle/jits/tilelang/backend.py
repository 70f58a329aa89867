"""Runs nvcc as TileLang does, in a worker that never sees the kernel's program."""

import os
import time
from collections.abc import Mapping
from unittest import mock

from kbundle.compiler.jobs import Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.jits.tilelang import NAME, headers
from kbundle.jits.traced import variable_inputs
from kbundle.model.builds import hidden
from kbundle.model.definitions import Definitions
from kbundle.model.errors import CompileError
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.backend import TracedBackend
from kbundle.system.stand_ins import REAL_TOOLS


class TileLang(TracedBackend):
    name, text = NAME, "source"

    def inputs(self, definitions: Definitions) -> Mapping[str, object]:
        payload = definitions.payload
        return {
            "the generated CUDA C++": hidden(payload["source"]),
            "the architecture": payload["arch"],
            "the dynamic shared memory": payload["shared"],
            **headers.flag_inputs(payload["flags"]),
            **headers.labelled(payload["headers"]),
            **variable_inputs(payload["variables"]),
        }

    def compile(self, wanted: Specialization, sandbox: Sandbox, tools: Toolchain) -> Outcome:
        from tilelang import env
        from tilelang.contrib import nvcc

        from kbundle.jits.tilelang.releases import own_flags

        if not (env.CUDA_HOME and os.path.exists(nvcc.get_nvcc_compiler())):
            cause = f"{wanted.kernel}: TileLang compiles with nvcc, and finds none."
            raise CompileError(cause, "Install the CUDA toolkit, or set CUDA_HOME.")
        payload, files = wanted.definitions.payload, wanted.files
        source, expected = payload["source"], payload["headers"]
        here = headers.digests(headers.included(source, payload["flags"], files))
        if other := sorted({name for name, _ in here.items() ^ expected.items()}):
            root, slash, rest = other[0].partition("/")
            cause = (
                f"it includes {files.get(root, root)}{slash}{rest}, which is missing or differs "
                "on this machine. Make that call in a workload."
            )
            return self.rejection(wanted, tools, cause, cacheable=False)
        flags = [*own_flags(), *(files.get(f, f) for f in payload["flags"])]
        others = {name: value for name, value in os.environ.items() if not name.startswith("NVCC_")}
        others[REAL_TOOLS] = "1"  # This compile is kbundle's own, so no stand-in is to record it.
        began = time.monotonic()
        try:
            with mock.patch.dict(os.environ, others | payload["variables"], clear=True):
                cubin = nvcc.compile_cuda(source, "cubin", payload["arch"].split(), options=flags)
        except RuntimeError as error:
            # nvcc may have failed for want of memory or a host compiler.
            log = str(error).removeprefix(source)
            return self.rejection(wanted, tools, f"{log:.2000}", cacheable=False)
        return self.outcome(wanted, tools, bytes(cubin), began, shared=payload["shared"])


BACKEND = TileLang()
