"""`cuda.bindings.runtime` reaches the same devices and memory as torch."""

BINDINGS_FIRST = """
    from cuda.bindings import runtime
    import torch

    status, properties = runtime.cudaGetDeviceProperties(0)
    assert (status, properties.major, properties.multiProcessorCount) == (0, 9, 132)
    given, host = torch.arange(4).cuda(), torch.zeros(4, dtype=torch.int64)
    to_host = runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
    assert runtime.cudaMemcpy(host.data_ptr(), given.data_ptr(), 32, to_host) == (0,)
    assert host.tolist() == [0, 1, 2, 3]
    with torch.cuda.device(1):
        pinned = torch.zeros(4).pin_memory()
    assert runtime.cudaPointerGetAttributes(pinned.data_ptr())[1].device == 1
    runtime.cudaMemset(given.data_ptr(), 1, 32)
    given.tolist()
"""


def test_the_runtimes_bindings_share_torchs_device_even_if_imported_first(program):
    program.capture({"main.py": BINDINGS_FIRST}, workload="gpus = 2")
    failure = " ".join(program.fails("replay").split())
    assert "main.py:14: " in failure
    assert "reads a value that the dry run made up" in failure
