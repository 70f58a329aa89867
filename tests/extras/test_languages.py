import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

import kbundle
from tests.double import H100, environment
from tests.extras import languages
from tests.extras.languages import function, on_double
from tests.project import RECIPES, ROOT, Project

worker = languages.worker

SOURCES = {
    "triton": """
        import triton
        import triton.language as tl
        {imports}

        @triton.jit(debug=True)
        def scale(x, n, BLOCK: tl.constexpr):
            i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.device_assert(n > 0, "puts the file's name in the code")
            tl.store(x + i, boost(tl.load(x + i, i < n)), i < n)
    """,
    "cutile": """
        import cuda.tile as ct
        {imports}

        @ct.kernel
        def scale(x, n, BLOCK: ct.Constant[int]):
            ct.assert_(n > 0)
            ct.store(x, (ct.bid(0),), boost(ct.load(x, (ct.bid(0),), (BLOCK,))))
    """,
}
HELPERS = {
    "triton": "import triton\n@triton.jit\ndef boost(v):\n    return v * 3\n",
    "cutile": "def boost(v):\n    return v * 3\n",
}
ARRAYS = {"triton": "*fp32", "cutile": "fp32[:]"}
each_language = pytest.mark.parametrize("language", ["triton", "cutile"])


def table(language, source, blocks="[64]"):
    return textwrap.dedent(f"""
        [kernels.{language}]
        language = "{language}"
        source = "{source}"
        entry = "scale"
        signature = {{ x = "{ARRAYS[language]}", n = "i32" }}
        tune = {{ BLOCK = {blocks} }}
        grid = ["cdiv(n, BLOCK)"]
    """)


def write(project, language, source="k.py", helper="helpers.py", module="helpers", more=""):
    return project.write(
        {
            "kbundle.toml": 'targets = ["sm_80"]' + table(language, source) + more,
            source: SOURCES[language].format(imports=f"from {module} import boost"),
            helper: HELPERS[language],
        }
    )


@each_language
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"source": "ops/k.py", "helper": "ops/helpers.py", "module": ".helpers"},
        {"source": "pkg/ops/k.py", "helper": "pkg/__init__.py", "module": ".."},
        {"source": "my ops/select.py", "helper": "lib/a/b.py", "module": "a.b"},
    ],
    ids=["sibling", "relative", "package", "include"],
)
def test_editing_a_helper_recompiles_and_editing_another_file_does_not(
    project, worker, cold_cache, language, layout
):
    write(project, language, **layout, more='include = ["lib"]\n')
    project.write({"pkg/ops/__init__.py": "", "unrelated.py": "A = 1"})
    before = function(worker.bundle(project), language).code

    project.edit("unrelated.py", "1", "2")
    assert worker.build(project).compiled == 0

    # The size stays the same, which would fool a cache of bytecode or of source lines.
    project.edit(layout.get("helper", "helpers.py"), "* 3", "* 5")
    report = worker.build(project)
    assert report.compiled == 1
    assert all("include-missing" in note for note in report.notes)
    assert function(report.bundle, language).code != before
    assert not list(project.folder.rglob("__pycache__"))


@each_language
def test_a_helper_outside_the_recipes_folders_is_never_served_stale(
    project, tmp_path, monkeypatch, language
):
    write(project, language, helper="../site/library.py", module="library")
    monkeypatch.syspath_prepend(tmp_path / "site")
    project.run("build")
    before = function(project / "kbundle-out/kernels.all.kbundle", language).code

    project.edit("../site/library.py", "* 3", "* 5")
    assert [project.json("build")["compiled"] for _ in range(2)] == [1, 0]
    assert function(project / "kbundle-out/kernels.all.kbundle", language).code != before


def test_a_failed_import_is_tried_again(project, worker, tmp_path):
    write(project, "cutile")
    project.edit("k.py", "import cuda", f"open({str(tmp_path / 'needed')!r}).close()\nimport cuda")
    assert "k.py:1: FileNotFoundError" in worker.complaint(project)
    (tmp_path / "needed").touch()
    assert worker.build(project).error is None


@each_language
def test_a_missing_extra_is_named(project, tmp_path, language):
    site = tmp_path / "site"
    site.mkdir()
    packages = os.path.dirname(os.path.dirname(pytest.__file__))
    for name in os.listdir(packages):
        if not name.startswith(("triton", "cuda_tile")):
            (site / name).symlink_to(os.path.join(packages, name))
    done = subprocess.run(
        [sys.executable, "-S", "-m", "kbundle", "build", write(project, language).folder],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert f"is not installed. Install kbundle with its `{language}` extra." in done.stderr


def mixed(folder):
    recipe = """
        targets = ["sm_90"]
        [workloads.main]
        run = ["python", "workload.py"]
        [kernels.cuda]
        source = "scale.cu"
        entry = "scale"
        args = ["x", "n"]
        tune = { BLOCK = [64, 128] }
        grid = ["cdiv(n, BLOCK)"]
        block = ["BLOCK"]
    """
    files = {
        "kbundle.toml": textwrap.dedent(recipe)
        + "".join(table(name, f"{name}_ops/k.py", "[64, 128]") for name in SOURCES),
        "scale.cu": """
            __global__ void scale(float *x, int n) {
                int i = blockIdx.x * BLOCK + threadIdx.x;
                if (i < n) x[i] *= 3;
            }
        """,
        "workload.py": """
            import kbundle
            kernels = kbundle.load("kernels.kbundle")
            x = kbundle.empty((256,), "float32")
            for name in ("cuda", "triton", "cutile"):
                kernels[name](x, 256)
        """,
    }
    for name, source in SOURCES.items():
        files[f"{name}_ops/k.py"] = source.format(imports="from helpers import boost")
        files[f"{name}_ops/helpers.py"] = HELPERS[name]
    return Project(folder).write(files)


def shipped(project):
    candidates = project.json("inspect", "kernels.kbundle")["candidates"]
    return sorted((c["kernel"], c["params"]["BLOCK"], c["target"]) for c in candidates)


@pytest.fixture(scope="module")
def three_languages(tmp_path_factory):
    project = mixed(tmp_path_factory.mktemp("mixed"))
    project.run("ship", "-j", "1")
    return project


def test_three_languages_ship_in_one_bundle(three_languages):
    assert shipped(three_languages) == [
        ("cuda", 64, "sm_90"),
        ("cutile", 64, "sm_90a"),
        ("triton", 64, "sm_90a"),
    ]


def test_the_bundle_is_the_same_from_another_folder_cache_and_job_count(
    three_languages, tmp_path, cold_cache
):
    elsewhere = mixed(tmp_path / "some where" / "else")
    elsewhere.run("ship", "-j", "2")
    first, second = (p / "kernels.kbundle" for p in (three_languages, elsewhere))
    assert first.read_bytes() == second.read_bytes()


def test_the_deployed_process_imports_no_compiler(three_languages, project):
    project.write(
        {n: (three_languages / n).read_bytes() for n in ("workload.py", "kernels.kbundle")}
    )
    script = "import sys, workload\nresult = double.launches, list(sys.modules)"
    launches, modules = on_double(project, script, H100)
    assert [launch.block for launch in launches] == [(64, 1, 1), (128, 1, 1), (1, 1, 1)]
    assert not [name for name in modules if name.startswith(("triton", "cuda.tile", "torch"))]


def test_a_warm_build_imports_no_compiler(three_languages):
    process = three_languages.spawn("build", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    report, imports = process.communicate()
    assert json.loads(report)["compiled"] == 0
    modules = [line.rpartition("|")[2].strip() for line in imports.splitlines()]
    assert "kbundle.compiler.python.loading" in modules
    assert not [name for name in modules if name.startswith(("triton", "cuda.tile"))]


def test_tuning_picks_the_winner_of_each_language_and_it_ships(
    three_languages, tmp_path, monkeypatch
):
    project = Project(shutil.copytree(three_languages.folder, tmp_path / "copy"))
    player = """
        if not kbundle.is_dry_run():
            from tests.double import Double
            Double.attach().on_launch = lambda launch: 100.0 * launch.grid[0]
    """
    project.edit("workload.py", "kernels =", textwrap.dedent(player) + "kernels =")
    with monkeypatch.context() as patch:
        for name, value in {**environment(), "PYTHONPATH": str(ROOT)}.items():
            patch.setenv(name, value)
        process = project.spawn("tune")
        _, errors = process.communicate()
        assert process.returncode == 0, errors

    project.run("ship")

    assert [block for _, block, _ in shipped(project)] == [128, 128, 128]


def test_jit_compiles_each_language_on_demand(three_languages, double):
    kernels = kbundle.jit(three_languages / "kbundle.toml")
    x = kbundle.empty((256,), "float32")
    for name in SOURCES:
        kernels[name].specialize(BLOCK=128)(x, 256)
    assert [launch.grid for launch in double.launches] == [(2, 1, 1)] * 2


@each_language
def test_the_example_recipe_ships_and_runs(tmp_path, language):
    ignored = shutil.ignore_patterns("kbundle-out", "*.kbundle", "__pycache__")
    project = Project(shutil.copytree(RECIPES / language, tmp_path / "copy", ignore=ignored))
    project.run("ship")
    script = "import workload\nworkload.main()\nresult = [l.function for l in double.launches]"
    expected = {"triton": ["matmul", "softmax"], "cutile": ["axpy", "transpose"]}
    assert on_double(project, script, H100) == expected[language]
