"""What `doctor` and a miss say on a card that the bundle was not replayed for."""

import json
import shutil
from dataclasses import replace

import pytest
from filelock import FileLock

from kbundle.bundle.reader import Bundle
from kbundle.model.devices import BUILT_IN
from kbundle.providers.captured.other_cards import why_not_replayed
from tests import double
from tests.extras.capture.program import PCIE, Program, script
from tests.project import ROOT

MAIN = script("""
    @triton.jit
    def fill(x, SMS: tl.constexpr):
        tl.store(x, SMS)

    @triton.jit
    def fill_ampere(x, SMS: tl.constexpr):
        tl.store(x, SMS)

    sms = triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"]
    (fill_ampere if sms == 108 else fill)[(1,)](Buffer(), sms)
""")


@pytest.fixture
def app(shared_folder, tmp_path):
    """Shipped for an H100, once for the whole run."""
    with FileLock(shared_folder / "cards.lock"):
        if not (shared_folder / "cards" / "app.kbundle").exists():
            Program(shared_folder / "cards").capture({"main.py": MAIN}).json("ship")
    copy = Program(shutil.copytree(shared_folder / "cards", tmp_path / "app"))
    copy.script = "main.py"
    return copy


def doctor(app, *gpus, status=0):
    process = app.spawn("doctor", "app.kbundle", "--json", env=double.environment(gpus))
    output, errors = process.communicate()
    assert process.returncode == status, errors
    return json.loads(output)


def test_doctor_names_each_other_card_once(app):
    (note,) = doctor(app, double.H100, PCIE, PCIE)["notes"]
    assert "for NVIDIA H100 80GB HBM3 (132 SMs), and on NVIDIA H100 PCIe (114 SMs)" in note
    process = app.spawn("doctor", "app.kbundle", env=double.environment([PCIE]))
    assert 'Add "h100-pcie" to `devices`' in " ".join("".join(process.communicate()).split())


def test_a_miss_names_the_card(app):
    message = app.served(device="h100-pcie", status=1).stderr
    assert "with SMS=114" in message
    assert 'Add "h100-pcie" to `devices`' in message


@pytest.mark.parametrize("name", ["NVIDIA H800", double.H100.name])
def test_the_table_for_an_unknown_card_can_be_pasted_into_the_recipe(app, name):
    gpu = replace(double.H100, name=name, sm_count=60)
    (note,) = doctor(app, gpu)["notes"]
    app.edit("kbundle.toml", "'h100'", note.partition("Add ")[2].partition(" to `devices`")[0])
    app.json("ship")
    assert doctor(app, gpu)["notes"] == []


def test_doctor_wants_a_target_for_the_card_and_not_for_every_kernel(app):
    assert '`devices` as "a100"' in doctor(app, double.A100, status=1)["error"]
    app.edit("kbundle.toml", "'h100'", "'h100', 'a100'")
    app.json("ship")
    assert doctor(app, double.A100, double.H100)["notes"] == []


def test_a_bundle_that_lists_no_devices_gets_no_advice():
    bundles = [Bundle(path) for path in (ROOT / "tests/formats").glob("v[12]/*.kbundle")]
    assert any(bundle.capture for bundle in bundles)
    assert not any(why_not_replayed(bundle, BUILT_IN["h100-pcie"]) for bundle in bundles)
