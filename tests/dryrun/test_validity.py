"""The record of which bytes of a storage are real."""

import random
import tracemalloc

import numpy

from kbundle.dryrun.validity import Elements, Validity


def test_any_sequence_of_writes_agrees_with_a_flag_for_each_element():
    chance = random.Random(0)
    for _ in range(200):
        real = numpy.full((4, 6), chance.random() < 0.5)
        stale, content = ~real, numpy.ones((4, 6), numpy.int16)
        expected, validity = content.copy(), Validity(content.nbytes, real=bool(real.all()))
        for _ in range(12):
            part = tuple(
                slice(chance.choice([0, 0, 1, 3]), None, chance.choice([1, 1, 2])) for _ in "xy"
            )
            view = content[part]
            start = view.ctypes.data - content.ctypes.data
            elements = Elements(start, view.shape, tuple(step // 2 for step in view.strides), 2)
            if chance.random() < 0.3:
                validity.settle(elements, content.reshape(-1).view(numpy.uint8))
                expected[part][stale[part]] = 0
                stale[part] = False
            else:
                each = numpy.reshape(chance.choices([True, False], k=view.size), view.shape)
                flags, settled = chance.choice([True, False, each]), chance.random() < 0.3
                validity.write(elements, flags, settled=settled)
                content[part] = expected[part] = 7
                real[part] = flags
                stale[part] = ~real[part] & (not settled)
            assert validity.holds(elements) == real[part].all()
            assert (validity.flags(Elements(0, (4, 6), (6, 1), 2)) == real).all()
            assert (content == expected).all()


def test_an_expanded_view_costs_only_its_distinct_elements():
    validity = Validity(8, real=False)
    validity.write(expanded := Elements(0, (1 << 50, 4), (0, 1), 1), True)
    assert validity.holds(expanded)
    assert not validity.holds(expanded._replace(start=1))


def test_filling_a_storage_in_slices_touches_only_each_slice():
    step, content = 1 << 12, numpy.ones(1 << 24, numpy.uint8)
    validity = Validity(content.size, real=True)
    validity.write(Elements(0, (step,), (1,), 1), False)
    tracemalloc.start()
    for start in range(step, 20 * step, step):
        validity.write(elements := Elements(start, (step,), (1,), 1), False)
        validity.settle(elements, content)
        assert not validity.holds(elements)
    _, most_allocated = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most_allocated < 16 * step
    assert content.size - numpy.count_nonzero(content) == 19 * step
