import subprocess
import sys

import pytest
from cuda.bindings import driver as cu

import kbundle
from kbundle.bundle.reader import Bundle
from tests.double import A100, H100, T4, Gpu, environment
from tests.project import Project
from tests.runtime.probes import Interface, compiled, new_stream, ok, on_threads, use_gpu

TARGETS = {
    "plain": ["sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
    "family": ["sm_80", "sm_100", "sm_100f", "sm_120f"],
    "specific": ["sm_89", "sm_90", "sm_90a", "sm_100f", "sm_100a", "sm_120a"],
}


@pytest.fixture(scope="module")
def many_targets(tmp_path_factory):
    tables = (
        f'[kernels.{name}]\nsource = "k.cu"\nentry = "k"\ntargets = {targets}\n'
        for name, targets in TARGETS.items()
    )
    recipe = 'name = "many"\ntargets = ["sm_80"]\n' + "".join(tables)
    # The variable makes a plain target's cubin differ from its family's.
    source = """
        #ifdef __CUDA_ARCH_FAMILY_SPECIFIC__
        __device__ int family;
        #endif
        extern "C" __global__ void k() {}
    """
    project = Project(tmp_path_factory.mktemp("many"))
    project.write({"kbundle.toml": recipe, "k.cu": source}).json("build")
    return project / "kbundle-out/many.all.kbundle"


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        (80, ["sm_80", "sm_80", None]),
        (86, ["sm_86", "sm_80", None]),
        (89, ["sm_86", "sm_80", "sm_89"]),
        (90, ["sm_90", None, "sm_90a"]),
        (100, ["sm_100", "sm_100f", "sm_100a"]),
        (103, ["sm_100", "sm_100f", "sm_100f"]),
        (120, ["sm_120", "sm_120f", "sm_120a"]),
        (121, ["sm_120", "sm_120f", None]),
    ],
)
def test_each_kernel_gets_the_best_target_that_runs(many_targets, double, capability, expected):
    double.reset([Gpu("Some GPU", capability, 64, 99 * 1024)])
    kernels = kbundle.load(many_targets)
    for name, target in zip(TARGETS, expected, strict=True):
        if target is None:
            with pytest.raises(kbundle.NoTargetError):
                kernels[name](grid=1, block=1)
            continue
        kernels[name](grid=1, block=1)
        cubin = double.launches[-1].cubin
        assert [t for t in TARGETS[name] if compiled(many_targets, name, t)[0] == cubin] == [target]


def test_no_fitting_target_says_why_each_was_refused(kernels, double):
    double.reset([T4])
    message = r"Tesla T4 \(capability 7.5\): sm_80 needs capability 8.0.*\nAdd sm_75 to `targets`"
    for action in (kernels["bump"], kernels.preload):
        with pytest.raises(kbundle.NoTargetError, match=message):
            action()


def test_a_driver_older_than_the_code_is_named_before_it_gets_any(kernels, pruned, double):
    if Bundle(pruned).module(0).cuda < 13:
        pytest.skip("every supported driver runs CUDA 12 code")
    double.reset(driver_version=12080)
    with pytest.raises(kbundle.DriverTooOldError, match=r"CUDA 13 \(580 or later\).*12\.8.*cu12"):
        kernels["bump"]()
    assert double.calls["cuLibraryLoadData"] == 0


def test_a_driver_with_no_gpu_says_so(kernels, double):
    double.reset([])
    with pytest.raises(kbundle.NoDriverError, match=r"offers no GPU.*CUDA_VISIBLE_DEVICES"):
        kernels["bump"]()


def run(script, pruned, variables):
    command = [sys.executable, "-c", f"import kbundle, os, sys\n{script}", pruned]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "NoDriverError: There is no NVIDIA driver here"),
        (
            "int cuDriverGetVersion(int *version) { *version = 11080; return 0; }",
            "DriverTooOldError: kbundle needs a driver for CUDA 12 (525 or later), and this one "
            "supports CUDA 11.8",
        ),
    ],
)
def test_no_driver_and_an_ancient_one_get_their_own_messages(pruned, tmp_path, source, message):
    # An unloadable library first on the path hides any driver that this machine has.
    (library := tmp_path / "libcuda.so.1").write_text("")
    if source:
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source.encode())
    done = run("kbundle.load(sys.argv[1])['bump']()", pruned, {"LD_LIBRARY_PATH": str(tmp_path)})
    assert message in done.stderr.splitlines()[-1]


def test_each_gpu_gets_its_own_target_winners_and_limits(kernels, pruned, double):
    double.reset([H100, A100])
    arrays = [kbundle.empty(64, device=device) for device in (0, 1)]
    for x in [*arrays, *map(Interface, arrays)] * 2:
        kernels["scale"](x, 1.0, 64)
    assert [(launch.device, launch.cubin, launch.function) for launch in double.launches] == [
        (0, *compiled(pruned, "scale", "sm_90", T="float", THREADS=64)),
        (1, *compiled(pruned, "scale", "sm_80", T="float", THREADS=128)),
    ] * 4
    assert int(ok(cu.cuCtxGetDevice())) == 0
    assert (kernels.clear(), double.loaded) == (2, [])


def test_a_call_without_arrays_goes_to_the_threads_current_gpu(kernels, double):
    double.reset([H100, A100])
    for ordinal in (1, 0, 1):
        use_gpu(ordinal)
        kernels["hungry"](stream=new_stream())
    assert [(launch.device, launch.shared // 1024) for launch in double.launches] == [
        (1, 100),
        (0, 200),
        (1, 100),
    ]
    assert kbundle.empty(1).device == 1


def test_prepared_launches_and_graphs_stay_on_their_gpu(kernels, double):
    double.reset([H100, H100])
    launches = [kernels["amplify"].prepare(kbundle.empty(1, device=n)) for n in (1, 0)]
    for submit in (*launches, kbundle.graph(launches[:1])):
        submit()
    assert [launch.device for launch in double.launches] == [1, 0, 1]
    with pytest.raises(kbundle.ArgumentError, match="several devices"):
        kbundle.graph(launches)
    with pytest.raises(kbundle.ArgumentError, match="'x' is on GPU 0, but the launch is on GPU 1"):
        launches[0].update(x=kbundle.empty(1))


def test_an_array_on_another_gpu_is_refused_by_name(kernels, double):
    double.reset([H100, H100])
    here, there = kbundle.empty(1), kbundle.empty(1, device=1)
    kernels["pointers"](here, None, here)
    with pytest.raises(kbundle.ArgumentError, match="'view' is on GPU 1, but the launch is on GPU"):
        kernels["pointers"](here, None, there)
    with pytest.raises(kbundle.ArgumentError, match="There is no GPU 2"):
        kbundle.empty(1, device=2)


@pytest.mark.parametrize("gpus", [[H100], [H100, A100]])
def test_a_new_thread_can_make_a_remembered_call_first_thing(kernels, double, gpus):
    double.reset(gpus)
    x = kbundle.empty(1, device=len(gpus) - 1)
    kernels["amplify"](x)
    on_threads(lambda _: kernels["amplify"](x))
    assert double.launches == [double.launches[0]] * 2


FORKS = """
kernels = kbundle.load(sys.argv[1])

def child():
    if not (pid := os.fork()):
        try:
            kernels["amplify"](kbundle.empty(1))
            print("loaded", kernels.stats.loads, flush=True)
        except kbundle.DriverError as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(pid, 0)

child()
from cuda.bindings import driver
driver.cuInit(0)
child()
kernels["amplify"](None)
child()
"""


def test_a_child_forked_after_load_launches_and_one_forked_after_cuda_is_told_why_not(pruned):
    done = run(FORKS, pruned, environment())
    before, *after = done.stdout.splitlines()
    assert before == "loaded 1", done.stderr
    assert ["forked after its parent had used CUDA" in line for line in after] == [True, True]
