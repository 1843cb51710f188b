"""The pass that groups global loads: its rules on small blocks, and that it changes no result of random ones."""

import random

import pytest

import tilewright
from tilewright import devices
from tilewright.buffers import Buffer, Space
from tilewright.dtypes import DType
from tilewright.indexing.expression import ONE, ZERO, as_index, variable
from tilewright.thread import ir
from tilewright.thread.grouping import group_loads
from tilewright.thread.ir import Kernel, Value
from tilewright.thread.text import verify_kernel

SIZE = 8
X, Y = (Buffer(name, DType.INT32, as_index(SIZE), Space.GLOBAL) for name in "xy")
TILE = Buffer("tile", DType.INT32, as_index(SIZE), Space.STAGED)
LANE, AT, NEXT = (variable(name, SIZE) for name in ("lane", "at", "next"))
BARRIER = ir.Intrinsic("workgroup_barrier")


def grouped(block, registers=32):
    numbers = variable("workgroup", 1), variable("subgroup", 1), LANE
    kernel = group_loads(Kernel((X, Y), {TILE: 0}, 4 * SIZE, *numbers, 1, None, tuple(block), 32), registers)
    verify_kernel(kernel)
    return list(kernel.body)


def load(offset=LANE, buffer=X, width=1):
    return ir.Load(Value(DType.INT32, width), buffer, offset, ())


def square(x):
    return ir.Compute(Value(DType.INT32, x.result.width), "multiply", (x.result, x.result))


def test_addresses_go_above_the_whole_group():
    a, b, c = load(), load(AT), load(NEXT)
    first, second, uses = ir.Let(AT, LANE // 2), ir.Let(NEXT, AT // 2), [square(a), square(b)]
    assert grouped([a, uses[0], first, b, uses[1], second, c]) == [first, second, a, b, c, *uses]


def test_an_address_that_was_loaded_comes_between_the_loads():
    a, b = load(), load(AT)
    use, address = square(a), ir.Let(AT, a.result)
    assert grouped([a, use, address, b]) == [a, address, b, use]


def test_loads_pass_a_staged_store():
    a, b = load(), load(ONE)
    store = ir.Store(a.result, TILE, LANE, ())
    assert grouped([a, store, b]) == [a, b, store]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("buffer", [X, Y, None])
def test_loads_pass_no_global_store_and_no_barrier(buffer, is_nested):
    a = load()
    obstacle = ir.Store(a.result, buffer, LANE, ()) if buffer else BARRIER
    block = [a, ir.For(AT, ZERO, ONE, ONE, (obstacle,)) if is_nested else obstacle, load(ONE)]
    assert grouped(block) == block


def test_what_a_branch_captures_stays_before_it():
    a, index, holds = load(), Value(DType.INT32, mutable=True), ir.Test(Value(DType.BOOL), ())
    captured = ir.IndexOf(Value(DType.INT32), LANE)
    branch = ir.If(holds.result, (ir.Compute(index, "move", (captured.result,)),))
    block = [holds, a, captured, branch, ir.Let(AT, index), load(AT)]
    assert grouped(block) == block


def test_a_group_keeps_within_its_registers():
    loads = [load(width=4) for _ in range(4)]
    uses = list(map(square, loads))
    block = [x for pair in zip(loads, uses, strict=True) for x in pair]
    assert grouped(block, registers=8) == [*loads[:2], *uses[:2], *loads[2:], *uses[2:]]


def random_block(choose, values, symbols, mutable, depth):
    block, values, symbols = [], list(values), list(symbols)
    for _ in range(choose(range(4, 40 >> depth))):
        kind = choose(["load"] * 5 + ["compute"] * 4 + ["let"] * 3 + ["move", "store", "barrier", "loop", "branch"])
        offset, buffer, operand = choose(symbols), choose([X, X, Y, TILE]), choose([*values, *mutable])
        if kind == "load":
            block.append(load(offset, buffer))
            values.append(block[-1].result)
        elif kind == "compute":
            values.append(Value(DType.INT32))
            block.append(ir.Compute(values[-1], "add", (operand, choose([*values[:-1], *mutable]))))
        elif kind == "let":  # symbols are bound again and again
            block.append(ir.Let(choose([AT, NEXT]), choose([operand, (offset + 3) % SIZE])))
            symbols.append(block[-1].variable)
        elif kind == "move":
            block.append(ir.Compute(choose(mutable), "move", (operand,)))
        elif kind == "store":
            block.append(ir.Store(operand, buffer, offset, ()))
        elif kind == "barrier" or depth == 2:
            block.append(BARRIER)
        else:
            body = tuple(random_block(choose, values, symbols, mutable, depth + 1))
            turn = variable(f"turn{depth}", 2)
            block.append(ir.For(turn, ZERO, turn.extent, ONE, body) if kind == "loop" else ir.If(operand, body))
    return block


def interpret(block, known, memory):
    """The global buffers are one memory, and others change all of it at a barrier."""
    for x in block:
        match x:
            case ir.IndexOf():
                known[x.result] = x.index.evaluate(known)
            case ir.Load():
                known[x.result] = memory[x.buffer.space][x.offset.evaluate(known)]
            case ir.Compute():
                known[x.result] = hash(tuple(known[operand] for operand in x.operands))
            case ir.Let():
                known[x.variable] = known[x.value] % SIZE if isinstance(x.value, Value) else x.value.evaluate(known)
            case ir.Store():
                memory[x.buffer.space][x.offset.evaluate(known)] = known[x.value]
            case ir.Intrinsic():
                memory.update({space: [hash((x, 1)) for x in words] for space, words in memory.items()})
            case ir.For() | ir.If():
                for _ in range(2 if isinstance(x, ir.For) else known[x.condition] % 2):
                    interpret(x.body, known, memory)
    return known, memory


def most_early_loads(block, result):
    """The most loads that have passed any one operation of the outer block."""
    others = [n for n, x in enumerate(block) if not isinstance(x, ir.For | ir.If) and x is not BARRIER]
    places = {id(x): n for n, x in enumerate(result)}
    loads = [(n, places[id(x)]) for n, x in enumerate(block) if isinstance(x, ir.Load)]
    stayed = [(n, places[id(block[n])]) for n in others]
    return max((sum(old > n and new < place for old, new in loads) for n, place in stayed), default=0)


@pytest.mark.parametrize("registers", [3, 32])
def test_random_blocks_keep_their_meaning(registers):
    changed = 0
    for seed in range(200):
        mutable = [Value(DType.INT32, mutable=True) for _ in range(2)]
        start = [ir.IndexOf(value, LANE + n) for n, value in enumerate(mutable)]
        block = start + random_block(random.Random(seed).choice, [], [LANE], mutable, 0)
        result = grouped(block, registers)
        before, after = (
            interpret(x, {LANE: 1}, {space: list(range(10, 10 + SIZE)) for space in Space}) for x in (block, result)
        )
        assert after == before, seed
        assert most_early_loads(block, result) < registers, seed
        changed += result != block
    assert changed > 150


def test_the_environment_overrides_the_target(monkeypatch):
    for setting, expected in ("", [False, True]), ("0", [False, False]), ("1", [True, True]):
        monkeypatch.setenv("TILEWRIGHT_GROUP_LOADS", setting)
        assert [devices.resolve(name, "sim")[0].groups_loads for name in ("sm_90a", "vulkan")] == expected
    monkeypatch.setenv("TILEWRIGHT_GROUP_LOADS", "yes")
    with pytest.raises(tilewright.Error, match="use 0 or 1"):
        devices.resolve("cpu", None)
