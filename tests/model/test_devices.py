import pytest

from kbundle.model.cards import card_of, torch_properties
from kbundle.model.devices import BUILT_IN, Profile, find_device, typical_device
from kbundle.model.errors import SpellingError


@pytest.mark.parametrize(
    ("spelling", "sm", "sm_count", "shared_kib", "memory_gib", "nvlinks"),
    [
        ("NVIDIA A100-SXM4-40GB", 80, 108, 163, 39, 12),
        ("A100 80GB PCIe", 80, 108, 163, 79, 0),
        ("a100_pcie_40gb", 80, 108, 163, 39, 0),
        ("H100 NVL", 90, 132, 227, 93, 0),
        ("nvidia-h20", 90, 78, 227, 95, 18),
        ("GH200", 90, 132, 227, 95, 0),
        ("gb200", 100, 152, 227, 185, 18),
        ("B300", 103, 148, 227, 267, 18),
        ("RTX PRO 6000", 120, 188, 99, 94, 0),
    ],
)
def test_a_card_is_found_however_it_is_punctuated_and_has_its_own_figures(
    spelling, sm, sm_count, shared_kib, memory_gib, nvlinks
):
    profile = find_device(spelling)
    assert (profile.sm, profile.sm_count, profile.max_shared >> 10) == (sm, sm_count, shared_kib)
    assert torch_properties(profile).total_memory == memory_gib << 30
    assert card_of(profile).nvlinks == nvlinks


def test_each_built_in_card_answers_to_both_of_its_names():
    for name, profile in BUILT_IN.items():
        assert (find_device(name), find_device(profile.name), profile.id) == (
            profile,
            profile,
            name,
        )


def test_a_bare_target_keeps_the_device_that_its_traces_were_made_for():
    devices = [typical_device(sm) for sm in (80, 86, 89, 90, 100, 103, 110, 120)]
    names = ["a100", "a10", "l4", "h100", "b200", "sm_103", "sm_110", "rtx5090"]
    assert [device.id for device in devices] == names
    assert [card_of(device).memory_gib for device in devices[5:7]] == [178, 178]


@pytest.mark.parametrize("name", ["h800", "a6000", "rtx 4080", "gb300"])
def test_an_unknown_card_is_not_taken_for_a_typo_of_another(name):
    with pytest.raises(SpellingError) as caught:
        find_device(name)
    assert caught.value.fix.startswith(f"The built-in cards are {', '.join(BUILT_IN)}. ")
    assert "put a table in the recipe's `devices`" in caught.value.fix


def test_an_unknown_variant_is_shown_the_full_names_of_its_model():
    with pytest.raises(SpellingError, match=r"that model are h200 \(NVIDIA H200\)\. For any other"):
        find_device("H200 NVL")


def test_a_card_with_memory_still_matches_the_real_gpu_in_every_record():
    real = Profile.typical("Lab", 86, 84)
    listed = Profile(**vars(real) | {"memory_gib": 47})
    assert (listed, hash(listed), listed.to_json()) == (real, hash(real), real.to_json())
    assert card_of(Profile.from_json(listed.to_dry_run_json())).memory_gib == 47
