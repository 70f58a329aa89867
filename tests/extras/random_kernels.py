"""Random integer kernels, each as the text of a Triton function and of its twin in NumPy."""

import random

import numpy

LANES, ROWS = 8, 3
SIZE = LANES * ROWS

_EXPRESSIONS = [
    *((f"{{a}} {sign} {{b}}",) * 2 for sign in "+-*&|^"),
    ("{a} // ({b} & 7 | 1)", "numpy.sign({a}) * (abs({a}) // ({b} & 7 | 1))"),
    ("{a} % -({b} & 7 | 1)", "numpy.fmod({a}, {b} & 7 | 1)"),
    ("{a} << ({b} & 7)",) * 2,
    ("{a} >> ({b} & 7)",) * 2,
    ("{a}.to(tl.uint32) >> 3", "{a}.astype('u4') >> 3"),
    ("{a}.to(tl.uint32) % 7", "{a}.astype('u4') % 7"),
    ("{a}.to(tl.uint8) < {b}.to(tl.uint8)", "{a}.astype('u1') < {b}.astype('u1')"),
    ("{a}.to(tl.int8)", "{a}.astype('i1')"),
    ("{a}.to(tl.int64) * {b} >> 20", "{a}.astype('i8') * {b} >> 20"),
    ("({a} & 255).to(tl.float32) * 0.5 + 3", "({a} & 255) * 0.5 + 3"),
    ("({a} & 4095).to(tl.float16)", "({a} & 4095).astype('f2')"),
    ("tl.minimum({a}, {b})", "numpy.minimum({a}, {b})"),
    ("tl.where(({a} < {b}) & (r < n), {a}, {c})", "numpy.where(({a} < {b}) & (r < n), {a}, {c})"),
    ("tl.where(({a} > 0) | (r == 2), {b}, {c})", "numpy.where(({a} > 0) | (r == 2), {b}, {c})"),
    ("{a} + tl.sum({b})", "{a} + {b}.sum()"),
    ("{a} - tl.max({b})", "{a} - {b}.max()"),
    ("r + tl.argmax({a}, 0)", "r + {a}.argmax()"),
    ("tl.cumsum({a}, 0)", "{a}.cumsum()"),
    ("tl.cumsum({a}, 0, reverse=True)", "{a}[::-1].cumsum()[::-1]"),
    ("tl.sum(tl.trans({a}[:, None] ^ {b}[None, :]), 1)", "({a}[:, None] ^ {b}).sum(0)"),
    ("tl.sort({a})", "numpy.sort({a})"),
    ("tl.gather({a}, {b} & 7, 0)", "{a}[{b} & 7]"),
    ("tl.load(x + ({a} & 15), {b} > 0, {c})", "numpy.where({b} > 0, x[{a} & 15], {c})"),
]
_STATEMENTS = [
    ("tl.store(out + row, {a}, {b} > {c})", "out[row[{b} > {c}]] = {a}[{b} > {c}]"),
    ("tl.store(out + (row ^ tl.max({a}) & 7), {b})", "out[row ^ {a}.max() & 7] = {b}"),
    ("tl.atomic_add(sums + ({a} & 15), {b})", "numpy.add.at(sums, {a} & 15, {b})"),
]
_BLOCKS = [
    ("if tl.max({a}) & 1:", "if {a}.max() & 1:"),
    ("if pid != 1:",) * 2,
    ("for _ in range(tl.min({a}) & 3):", "for _ in range({a}.min() & 3):"),
    ("for _ in range(pid, n, 2):",) * 2,
]
_START = [
    ("def kernel(x, y, out, sums, n):", "def reference(x, y, out, sums, n, pid):"),
    (f"    r, pid = tl.arange(0, {LANES}), tl.program_id(0)", f"    r = numpy.arange({LANES})"),
    (f"    row = pid * {LANES} + r",) * 2,
    ("    a, b, c = tl.load(x + row), tl.load(y + row), r", "    a, b, c = x[row], y[row], r"),
    ("", "    c = c.astype('i4')"),
]


def sources(seed):
    draw, lines = random.Random(seed), list(_START)

    def add(pair, depth):
        names = dict(zip("abc", draw.sample("abc", 3), strict=True))
        lines.append(tuple("    " * depth + text.format(**names) for text in pair))

    def block(depth, length):
        for _ in range(length):
            if (choice := draw.random()) < 0.15 and depth < 3:
                add(draw.choice(_BLOCKS), depth)
                block(depth + 1, 2)
            elif choice < 0.3:
                add(draw.choice(_STATEMENTS), depth)
            elif choice < 0.33 and depth == 1:
                add(("if tl.max({a}) & 3 == 1: return", "if {a}.max() & 3 == 1: return"), depth)
            else:
                ours, numpys = draw.choice(_EXPRESSIONS)
                add((f"{{a}} = ({ours}).to(tl.int32)", f"{{a}} = ({numpys}).astype('i4')"), depth)

    block(1, 12)
    add(("tl.store(out + row, a ^ b ^ c, r < n)", "out[row[:n]] = (a ^ b ^ c)[:n]"), 1)
    return ["\n".join(side) + "\n" for side in zip(*lines, strict=True)]


def expected(text, x, y, n):
    exec(text, scope := {"numpy": numpy})
    out, sums = numpy.zeros((2, SIZE), numpy.int32)
    for pid in range(ROWS):
        scope["reference"](x, y, out, sums, n, pid)
    return out, sums
