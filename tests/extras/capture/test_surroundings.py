"""What a dry workload finds around it, whether or not it imports torch."""

from tests.extras.capture.program import script

ASKING = """
    import pathlib, subprocess
    from cuda.bindings import driver

    @triton.jit
    def clear(x):
        tl.store(x, 0)

    clear[(1,)](Buffer())
    assert subprocess.check_output(["nvidia-smi", "-L"], text=True).count("NVIDIA L4") == 3
    driver.cuInit(0)
    assert driver.cuDeviceGetCount()[1] == 3
    assert driver.cuDeviceGetName(64, 2)[1].startswith(b"NVIDIA L4")
    assert driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1]) == (0,)
    assert driver.cuMemAlloc(4)[0] == driver.CUresult.CUDA_ERROR_NOT_SUPPORTED
    times = pathlib.Path.home() / ".cache/tuner/times"
    assert times.read_text() == "measured"
    times.write_text("made up")
"""


def test_it_finds_the_recipes_gpus_and_leaves_the_real_caches_alone(program, monkeypatch):
    monkeypatch.setenv("HOME", str(program / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    program.write({"home/.cache/tuner/times": "measured"})
    program.capture({"main.py": script(ASKING)}, devices=["l4"], workload="gpus = 3").run("replay")
    assert (program / "home/.cache/tuner/times").read_text() == "measured"
