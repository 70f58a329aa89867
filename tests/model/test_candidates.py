import hashlib

import pytest

from kbundle.model.candidates import Axis, Candidate, Space


def test_the_stable_hash_is_the_documented_encoding():
    encoded = (
        b"19:kbundle-candidate-1,7:rmsnorm,3:EPS,18:f:3fe0000000000000,4:FAST,6:b:true,"
        b"1:T,8:s:__half,7:THREADS,5:i:256,"
    )
    candidate = Candidate("rmsnorm", {"T": "__half", "THREADS": 256, "FAST": True, "EPS": 0.5})
    assert candidate.hash == hashlib.sha256(encoded).hexdigest()[:32]
    assert candidate.hash == "be82511a1587e1dccc0ebd57fb3f57b2"


def test_parameter_order_does_not_change_the_hash():
    assert Candidate("k", {"A": 1, "B": 2}).hash == Candidate("k", {"B": 2, "A": 1}).hash


def test_values_that_python_holds_equal_have_different_hashes():
    assert len({Candidate("k", {"A": value}).hash for value in (1, True, "1", 1.0, "true")}) == 5


def test_text_cannot_forge_a_second_parameter():
    assert Candidate("k", {"A": "x,1:B,3:s:y"}) != Candidate("k", {"A": "x", "B": "y"})


SPACE = Space((Axis.of("A", [1, True]), Axis(("B", "C"), (("x", 1), ("y", 2), ("y", 3)))))


def test_the_last_axis_varies_fastest():
    assert [SPACE.values(n)["C"] for n in range(SPACE.size)] == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("ordinal", range(6))
def test_an_ordinal_and_its_values_lead_to_each_other(ordinal):
    assert SPACE.ordinal(SPACE.values(ordinal)) == ordinal


@pytest.mark.parametrize("values", [{"A": 1, "B": "x", "C": 2}, {"A": 1.0, "B": "x", "C": 1}, {}])
def test_a_point_outside_the_space_has_no_ordinal(values):
    assert SPACE.ordinal(values) is None
