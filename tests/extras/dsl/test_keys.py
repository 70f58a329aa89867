"""The key that is taken before tracing tells apart whatever the libraries make at run time."""

from types import SimpleNamespace

import pytest


@pytest.fixture
def key():
    from flash_attn.cute.flash_fwd_sm90 import FlashAttentionForwardSm90

    from kbundle.jits.cute import keys, shortcuts

    keys.allow_shortcuts("quack")
    keys.allow_shortcuts("flash_attn.cute", traces=["quack"])
    function, _ = shortcuts._unbound(FlashAttentionForwardSm90.__call__, ())
    return lambda value: keys.Call(function, [SimpleNamespace(), value], {}, "").inputs


def test_a_closure_under_a_decorator_counts(key):
    from flash_attn.cute.utils import create_softcap_scoremod, create_softcap_scoremod_bwd

    for make in (create_softcap_scoremod, create_softcap_scoremod_bwd):
        assert key(make(30.0)) == key(make(30.0)) != key(make(50.0))


def test_namesakes_from_one_factory_differ(key):
    from quack import utils

    text = """
def factory(n):
    class Made:
        def method(self):
            return n
    return Made, (lambda: 1, lambda: 2)
"""
    made = {}
    exec(text, vars(utils), made)
    (one, lambdas), (again, _), (two, _) = map(made["factory"], (1, 1, 2))
    assert key(one()) == key(again()) != key(two())
    assert key(lambdas[0]) != key(lambdas[1])


def test_dynamic_sizes_count_by_their_divisibility_and_by_which_are_the_same(key):
    from cutlass import Float32, cute

    def tensor(rows, columns):
        return cute.runtime.make_fake_compact_tensor(Float32, (rows, columns))

    any_size = cute.sym_int
    keys = [
        key(tensor(any_size(), any_size())),
        key(tensor(same := any_size(), same)),
        key(tensor(any_size(), any_size(divisibility=8))),
    ]
    assert len(set(map(str, keys))) == 3
    assert keys[0] == key(tensor(any_size(), any_size()))


def test_the_programs_own_code_has_no_key(key):
    from cutlass import cute

    from kbundle.jits.spelling import Unspellable

    for own in (lambda: 1, cute.jit(test_namesakes_from_one_factory_differ), object()):
        with pytest.raises(Unspellable):
            key(own)
