"""Writes training loops with random conditions, schedules and growth. Each ends by reporting its own variables."""

import random
import textwrap

HEAD = """\
import bisect, collections, itertools, math, random, sys
import numpy as np
def block(units):
    return torch.empty(int(units) << 25, dtype=torch.uint8, device="cuda")
def every(at, period, offset=0):
    if at < offset:
        return False
    return (at - offset) % period == 0
class Clock:
    def __init__(self): self.ticks = 0
    def tick(self, by=1): self.ticks += by
    @property
    def thousands(self): return self.ticks // 100
"""

# How a loop counts: the statement that makes the counter, the one that moves it on, and the expression for it.
COUNTERS = [
    ("n = 0", "n += 1", "n"),
    ("n = 0.0", "n = n + 1", "int(n)"),
    ("n = np.int64(0)", "n += 1", "n"),
    ("n = np.zeros(1)", "n[0] += 1", "int(n[0])"),
    ("n = torch.zeros((), dtype=torch.long)", "n += 1", "n.item()"),
    ("n = torch.zeros(1, device='cuda')", "n.add_(1)", "int(n)"),
    ("n = {'step': 0}", "n['step'] += 1", "n['step']"),
    ("n = Clock()", "n.tick()", "n.ticks"),
    ("n = []", "n.append(0.5)", "len(n)"),
    ("n = torch.optim.lr_scheduler.StepLR(optimizer, 10**6)", "n.step()", "n.last_epoch"),
]


def condition(draw, n, total):
    at, period = draw.randrange(total // 10, total * 5 // 4), draw.randrange(7, total // 2)
    return draw.choice(
        [
            f"{n} == {at}",
            f"{n} % {period} == {period - 1}",
            f"not {n} % {period} and {n} > {at}",
            f"{at / total:.3f} < {n} / {total} < {at / total + 0.02:.3f}",
            f"{n} in range({at}, {at + 40}, 13)",
            f"{n} in {{{at}, {at + period}}}",
            f"every({n}, {period}, offset={at})",
            f"math.cos({n} / {total} * 3) < {-draw.random():.2f}",
            f"bisect.bisect([{at}, {at + 3}], {n}) == 1",
            f"any({n} == each for each in ({at}, {at * 2}))",
            f"{n} > {at} and {n} & ({n} - 1) == 0",
            f"str({n}).endswith('{at % 100:02}')",
        ]
    )


def size(draw, n, total):
    at = draw.randrange(total // 10, total)
    return draw.choice(
        [
            f"{draw.randrange(1, 400)}",
            f"1 + {n} // {draw.randrange(3, 30)}",
            f"min(300, 2 ** ({n} // {total // 7}))",
            f"{draw.sample(range(1, 400), 5)}[{n} // {total // 9} % 5]",
            f"{{{at}: 350}}.get({n}, 2)",
            f"200 + int(150 * math.sin({n} / {draw.randrange(20, 200)}))",
            f"300 if {n} == {at} else 3",
            f"abs({at} - {n}) // 4 + 1",
        ]
    )


def part(draw, number, n, total, items_differ):
    """The set-up and the statements of one thing that the loop does."""
    test, amount, name = condition(draw, n, total), size(draw, n, total), f"held{number}"
    small, most = draw.randrange(1, 4), draw.randrange(5, 200)
    each = 1
    if items_differ:
        small = each = f"1 + ({amount}) // 20"
    return draw.choice(
        [
            ("", f"if {test}:\n    block({amount})"),
            ("", f"block({amount})"),
            ("", f"{test} and block({draw.randrange(100, 500)}).numel()"),
            ("", f"match {n} // {total // 6}:\n    case 2 | 9: block({amount})\n    case k if k > 4: block(77)"),
            (f"{name} = None", f"if {test}:\n    {name} = block({draw.randrange(50, 300)})"),
            (f"{name} = []", f"if {test}:\n    {name}.append(block({small}))"),
            (f"{name} = []", f"{name}.append(block({each}))"),
            (f"{name} = collections.deque(maxlen={most})", f"{name}.append(block({small}))"),
            (f"{name} = []", f"{name}.append(block({small}))\nif len({name}) > {most}:\n    {name}.pop(0)"),
            (f"{name} = []", f"{name}.append(block({small}))\nif len({name}) == {most}:\n    {name}.clear()"),
            (f"{name} = {{}}", f"{name}[{n} % {most}] = block({small})"),
        ]
    )


def random_script(seed, total=480, items_differ=False):
    draw = random.Random(seed)
    make, move_on, n = draw.choice(COUNTERS)
    parts = [part(draw, number, n, total, items_differ) for number in range(draw.randint(1, 3))]
    statements = ["step()", move_on, *(each for _, each in parts)]
    draw.shuffle(statements)
    body = "\n".join(statements)
    epochs = draw.choice([8, 12, 40])
    loop = draw.choice(
        [
            f"for _ in range({total}):\n{indent(body)}",
            f"while {n} < {total}:\n{indent(body)}",
            f"while True:\n{indent(body)}\n    if {n} >= {total}: break",
            f"for i, _ in enumerate(itertools.repeat('x', {total})):\n{indent(body)}",
            f"for _ in range({epochs}):\n    for _ in range({total // epochs}):\n{indent(body, 2)}",
            f"for _ in range({epochs}):\n    for _ in torch.utils.data.DataLoader(range({total // epochs})):\n"
            f"{indent(body, 2)}",
        ]
    )
    program = "\n".join([make, *(each for each, _ in parts), loop, f"sys.exit('the count is %d' % {n})"])
    return HEAD + (f"def main():\n{indent(program)}\nmain()" if draw.random() < 0.5 else program)


def indent(text, levels=1):
    return textwrap.indent(text, "    " * levels)
