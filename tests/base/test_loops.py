"""Loops are found from the running code, however they are written."""

import pytest

from hvdrl.base import loops

# Each `mark(n)` is in n loops.
FORMS = {
    "for": "mark(0)\nfor a in range(2):\n mark(1)\n for b in range(2): mark(2)\n mark(1)\nelse: mark(0)",
    "while": "a = 0\nwhile a < 2:\n a += 1; b = 0; mark(1)\n while b < 2: b += 1; mark(2)\nmark(0)",
    "one line": "for a in range(2): mark(1)\nmark(0); [mark(1) for a in range(2)]; mark(0)",
    "handlers": "for a in range(2):\n try: 1 / 0\n except ArithmeticError: mark(1)\n finally: mark(1)\nmark(0)",
    "a handler is no loop": "try: 1 / 0\nexcept ArithmeticError: mark(0)\nmark(0)",
    "with": "with open('/dev/null'):\n mark(0)\n for a in range(2):\n  with open('/dev/null'): mark(1)",
    "helper": "def f():\n for b in range(2): mark(2)\n mark(1)\nfor a in range(2): f()",
    "last turn": "for a in range(2):\n if a: mark(0); break\n mark(1)",
    "long": "for a in range(2):\n" + " x = 1\n" * 300 + " mark(1)\nmark(0)",
}


def run(source, mark):
    exec(compile(source, "<none>", "exec"), {"mark": mark, "__name__": "script"})


def own_loops():
    return [loop for loop in loops.around() if loop.code.co_filename == "<none>"]


@pytest.mark.parametrize("form", FORMS)
def test_how_many_loops_are_around(form):
    seen = []
    run(FORMS[form], lambda depth: seen.append((depth, len(own_loops()))))
    assert seen
    assert [pair for pair in seen if pair[0] != pair[1]] == []


@pytest.mark.parametrize(
    ("body", "early"),
    [("pass", False), ("assert a < 9", False), ("if a > 9: break", True)],
)
@pytest.mark.parametrize("head", ["for a in range(1):", "while not a:\n a += 1"])
def test_ways_out_and_counters(head, body, early):
    seen = []
    run(f"a = 0\n{head}\n b = 3\n mark()\n {body}", lambda: seen.extend(own_loops()[:1]))
    assert (seen[0].can_end_early(), seen[0].counters(), seen[0].is_left()) == (early, ["a"], True)


def test_the_generator_of_a_loop_is_in_none_of_its_turns():
    found, seen = [], []

    def generator():
        yield
        seen.append(found[0].is_in_a_turn())

    for _ in generator():
        found.append(loops.around()[-1])
        seen.append(found[0].is_in_a_turn())
    assert seen == [True, False]
