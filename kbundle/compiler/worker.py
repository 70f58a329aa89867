"""A worker process: reads jobs on stdin and answers on stdout, until stdin closes."""

import errno
import os
import pickle
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from kbundle.compiler.jobs import CrashError, Job, Outcome, SpentWorkerError
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.sandbox import Sandbox
from kbundle.hooks.watching import VARIABLES
from kbundle.model.errors import CompileError, Error


def serve(scratch: Path, languages: list[str]) -> None:
    # Compilers and users' Python print to stdout and read stdin, so the pipes move out of the way.
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    # A captured or served program may start workers. Their JITs must not be patched, and their
    # queries of the driver do not belong in a dry run's report.
    for variable in (*VARIABLES, "KBUNDLE_DRY_ORIGINS"):
        os.environ.pop(variable, None)
    for language in languages:
        BACKENDS[language].warm_up()
    sandbox = None
    while jobs.peek(1):
        job: Job = pickle.load(jobs)
        answer: Outcome | Exception
        try:
            if sandbox is None or sandbox.snapshot.digest != job.snapshot.digest:
                sandbox = None
                sandbox = Sandbox(scratch, job.snapshot)
            answer = _run(job, sandbox)
        except (Error, CrashError, SpentWorkerError) as error:
            answer = error
        except MemoryError:
            answer = CrashError("it ran out of memory")
        except OSError as error:
            fix = "Free some space there, or set TMPDIR"
            if error.errno in (errno.ENOMEM, errno.EAGAIN):
                fix = "Allow it more memory and processes, or lower -j"
            answer = CompileError(f"The compiler cannot work in {scratch}: {error}.", f"{fix}.")
        pickle.dump(answer, answers)
        answers.flush()


def _run(job: Job, sandbox: Sandbox) -> Outcome:
    sandbox.forget_reads()
    outcome = BACKENDS[job.unit.program.language].run(job, sandbox)
    return replace(
        outcome,
        reads=tuple(sorted({*sandbox.reads, job.unit.program.source})),
        system_reads=tuple(sorted(sandbox.system_reads)),
        seen_outside=sandbox.seen_outside,
        rejected={
            entry: sandbox.shorten_paths(log).strip() for entry, log in outcome.rejected.items()
        },
    )


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2:])
