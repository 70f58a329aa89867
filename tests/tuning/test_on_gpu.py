import pytest

SOURCE = """
template <int SPINS> __global__ void bump(float* x) {
    for (long long start = clock64(); clock64() - start < SPINS * 100000LL;) {}
    x[threadIdx.x] += SPINS ? 1 : 2;
}
"""

WORKLOAD = """
import numpy as np
import kbundle

x = kbundle.to_device(np.zeros(32, "float32"))
kbundle.load("app.kbundle")["bump"](x)
assert kbundle.is_dry_run() or (x.to_numpy() == 1).all()
"""

RECIPE = """
name = "app"
targets = ["sm_{sm}"]

[kernels.bump]
source = "bump.cu"
entry = "bump<{{SPINS}}>"
tune = {{ SPINS = [8, 0, 1, 4] }}
grid = [1]
block = [32]

[workloads.main]
run = ["python", "workload.py"]
"""


@pytest.mark.gpu
def test_fastest_right_candidate_wins_on_hardware(project):
    from kbundle.runtime.devices import driver

    recipe = RECIPE.format(sm=driver.gpu().profile.sm)
    project.write({"kbundle.toml": recipe, "bump.cu": SOURCE, "workload.py": WORKLOAD})
    [result] = project.json("ship", "--tune", "--require-tuned")["tune"]["results"]
    assert result["winner"]["tune"] == {"SPINS": 1}
    assert [item["tune"] for item in result["disqualified"]] == [{"SPINS": 0}]
    shipped = project.json("inspect", "app.kbundle")["candidates"]
    assert [item["params"] for item in shipped] == [{"SPINS": 1}]
    project.run("check", "--on-device")
