"""A miss gets Inductor's compile pool, and a hit its static launcher."""

from tests.extras.cuda_build.test_graphs import app  # noqa: F401
from tests.extras.cuda_build.test_programs import on_machine

MAIN = """
    import sys, time
    import kbundle, psutil, torch
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

    loaded, made = [], StaticallyLaunchedCudaKernel.__init__
    StaticallyLaunchedCudaKernel.__init__ = lambda *args: loaded.append(made(*args))
    x, served = torch.ones(64, device="cuda"), torch.compile(torch.tanh)
    served(x), served(x)
    with kbundle.record() as recording:
        served(x)
    assert (len(loaded), len(recording.hashes), psutil.Process().children()) == (1, 1, [])

    torch.compile(torch.erf)(x)
    while not AsyncCompile.use_process_pool():
        time.sleep(0.1)
    sys.modules["kbundle.jits.triton.interception"]._stock_compile = None
    torch.compile(torch.atan)(x)
"""


def test_the_pool_starts_at_the_first_miss_and_compiles_the_next(app):  # noqa: F811
    app.write({"missing.py": MAIN})
    command, log = ["kbundle", "run", "app.kbundle", "--", "python", "missing.py"], app / "log"
    variables = {"TORCHINDUCTOR_COMPILE_THREADS": "2", "KBUNDLE_MISS_LOG": str(log)}
    launches, done = on_machine(app, command, **variables)
    assert [launch.name.split("_")[3] for launch in launches] == [*["tanh"] * 3, "erf", "atan"]
    assert done.stderr.count("Triton compiles instead") == len(log.read_text().splitlines()) == 2
