"""The interpreter of Triton's IR, on plain arrays. `SEEDS=N` tries more random kernels."""

import os
import runpy

import numpy
import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kbundle.dryrun.computing import interpreter
from kbundle.dryrun.computing.interpreter import Program, TooLarge
from kbundle.dryrun.computing.ir import NotComputable
from kbundle.dryrun.computing.memory import Memory, Storage
from kbundle.dryrun.validity import Elements, Validity
from kbundle.jits.triton.front_end import PINNED_OPTIONS, inlined_ir
from tests.extras import random_kernels


class Tensor:
    def __init__(self, values, dtype="i4", real=True):
        self.array = numpy.array(values, dtype)
        self.address, self.validity = self.array.ctypes.data, Validity(self.array.nbytes, real=True)
        self.elements = Elements(0, self.array.shape, (1,), self.array.itemsize)
        self.validity.write(self.elements, real)
        self.type = f"*{'fp' if self.array.dtype.kind == 'f' else 'i'}{8 * self.array.itemsize}"

    @property
    def real(self):
        return self.validity.flags(self.elements)

    @property
    def known(self):
        """Its values, with None for each that is made up."""
        return numpy.where(self.real, self.array.astype(object), None).tolist()


def program_of(kernel, *arguments):
    types = (getattr(argument, "type", "i32") for argument in arguments)
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)))
    return Program(inlined_ir(source, GPUTarget("cuda", 90, 32), PINNED_OPTIONS))


def run(kernel, grid, *arguments, others=()):
    def find(address, _):
        for t in (*arguments, *others):
            if isinstance(t, Tensor) and 0 <= address - t.address < t.array.nbytes:
                return Storage(t.address, t.array.nbytes, t.array.view("u1"), t.validity)
        return None

    program = kernel if isinstance(kernel, Program) else program_of(kernel, *arguments)
    program.run([grid], [getattr(a, "address", a) for a in arguments], Memory(find))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "12"))))
def test_a_random_kernel_gives_what_numpy_does(seed, tmp_path):
    text, reference = random_kernels.sources(seed)
    (file := tmp_path / "k.py").write_text(f"import triton.language as tl\n{text}")
    kernel = triton.jit(runpy.run_path(str(file))["kernel"])
    draw, size = numpy.random.default_rng(seed), random_kernels.SIZE
    program = program_of(kernel, *[Tensor([0])] * 4, 0)
    for share_made_up in (0, 0.05, 0.3):
        x, y = draw.integers(-99, 99, (2, size), numpy.int32)
        real, n = draw.random(size) >= share_made_up, int(draw.integers(1, 9))
        outputs = Tensor([0] * size), Tensor([0] * size)
        run(program, random_kernels.ROWS, Tensor(x), Tensor(y, real=real), *outputs, n)
        from_zeros = random_kernels.expected(reference, x, y * real, n)
        on_a_gpu = random_kernels.expected(reference, x, y, n)
        for output, zeros, true in zip(outputs, from_zeros, on_a_gpu, strict=True):
            assert output.array.tolist() == zeros.tolist(), text
            assert (output.array == true)[output.real].all(), text
            assert share_made_up or output.real.all(), text


@triton.jit
def copy_to(source, places, out):
    r = tl.arange(0, 4)
    tl.store(out + r, 9)
    tl.store(out + tl.load(places + r), tl.load(source + r))


def test_a_write_outside_a_tensor_undoes_the_whole_launch():
    out, neighbour = Tensor([1, 2, 3, 4], real=numpy.array([1, 0, 1, 1], bool)), Tensor([5] * 4)
    for stray in (-1, 4, (neighbour.address - out.address) // 4):
        with pytest.raises(NotComputable, match="outside a tensor"):
            run(
                copy_to, 1, Tensor([7] * 4), Tensor([0, 1, 2, stray], "i8"), out, others=[neighbour]
            )
        assert (out.known, neighbour.known) == ([1, None, 3, 4], [5] * 4)


def test_a_read_outside_a_tensor_and_a_race_between_lanes_are_made_up():
    run(copy_to, 1, Tensor([6, 7, 8]), Tensor(range(4)), out := Tensor([0] * 4))
    assert out.known == [6, 7, 8, None]
    run(copy_to, 1, Tensor([5, 6, 7, 7]), Tensor([0, 0, 3, 3]), out)
    assert out.known == [None, 9, 9, 7]


def test_a_write_through_a_table_needs_a_real_address():
    @triton.jit
    def kernel(table):
        tl.store(tl.load(table + tl.arange(0, 2)).to(tl.pointer_type(tl.int32)) + 1, 7)

    targets = [Tensor([0, 0]), Tensor([0, 0])]
    addresses = [target.address for target in targets]
    with pytest.raises(NotComputable, match="belongs to no tensor"):
        run(kernel, 1, Tensor(addresses, "i8", real=numpy.array([True, False])), others=targets)
    assert targets[0].known == [0, 0]
    run(kernel, 1, Tensor(addresses, "i8"), others=targets)
    assert [target.known for target in targets] == [[0, 7]] * 2


def test_a_loop_that_never_ends_is_given_up(monkeypatch):
    @triton.jit
    def kernel(out):
        while tl.load(out) > 0:
            tl.store(out, tl.load(out) + 1)

    monkeypatch.setattr(interpreter, "BUDGET", 5000)
    with pytest.raises(TooLarge):
        run(kernel, 1, out := Tensor([1]))
    assert out.known == [1]


def test_only_floats_that_every_gpu_agrees_on_are_real():
    @triton.jit
    def kernel(source, out):
        x = tl.load(source)
        tl.store(out, x + 0.5)
        tl.store(out + 1, x * 2 + 1)
        tl.store(out + 2, x.to(tl.bfloat16).to(tl.float32))
        tl.store(out + 3, tl.max(tl.load(source + tl.arange(0, 2))))
        tl.store(out + 4, x * 0.1 + 1)
        tl.store(out + 5, x / 3)
        tl.store(out + 6, tl.where(tl.exp(x) > 2, 1.0, 2.0))
        tl.store(out + 7, tl.sum(tl.load(source + tl.arange(0, 2))))

    run(kernel, 1, Tensor([259, 300], "f4"), out := Tensor([5] * 8, "f4"))
    assert out.known == [259.5, 519, 260, 300, None, None, None, None]


def test_assembly_and_the_order_of_atomics_give_made_up_values():
    @triton.jit
    def kernel(out):
        x = tl.load(out)
        tl.store(
            out + 1, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)
        )
        tl.store(out + 3 + tl.program_id(0), tl.atomic_add(out + 2, x))

    run(kernel, 2, out := Tensor([4] * 5))
    assert out.known == [4, None, 12, None, None]


def test_states_survive_any_number_of_launches_that_branch_on_made_up_values():
    out = Tensor([1, 2, 3], real=numpy.array([True, False, True]))
    for _ in range(600):
        out.validity.mark_settled()
        out.validity.write(Elements(0, (1,), (1,), 4), True)
    out.validity.settle(out.elements, out.array.view("u1"))
    assert (out.known, out.array.tolist()) == ([1, None, None], [1, 0, 3])
