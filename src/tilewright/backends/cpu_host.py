"""The CPU's launch plan and thread pool, as native code.

A launch deals its workgroups out in one contiguous range for each thread, so that a thread tends to meet the data that
it left in its cache. A thread that runs out steals from the others' ranges. The caller waits only for workers that have
joined the launch, so one that is asleep or descheduled costs nothing.

A thread that waits spins for a short time, and then sleeps. Workers offer their core to others between launches, so
that they are seldom preempted within one. The caller never does, since it would lose a whole time slice. Workers are
kept off its core: Linux tends to wake a thread beside its waker, above all in a virtual machine.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from tilewright.backends.llvm_text import FunctionWriter, Operand
from tilewright.indexing.expression import Symbol
from tilewright.program import Launch
from tilewright.runtime.pool import LINE_WORDS, SCRATCH_BYTES, Word

_WORD, _POINTER, _VOID = ir.IntType(64), ir.PointerType(), ir.VoidType()
_KERNEL = ir.FunctionType(_VOID, [_POINTER, _WORD, _POINTER])
_SPINS_PER_LOOK = 128  # at the clock
_SPIN_NANOSECONDS = 200_000  # a few times what waking takes, and more than Python needs between two calls
_NANOSECONDS_PER_YIELD = 100_000
_MASK_WORDS = 128  # a bit for each core that Linux can have
_MONOTONIC_CLOCK, _FUTEX_WAIT, _FUTEX_WAKE = 1, 128, 129
# For each architecture, the intrinsic to spin on, and the number of Linux's futex call.
_SYSTEMS = {"x86_64": (["llvm.x86.sse2.pause"], 202), "aarch64": (["llvm.aarch64.isb", ir.IntType(32)(15)], 98)}


def plan_module(launches: Sequence[Launch], sizes: Sequence[Symbol]) -> str:
    """`plan(table, pool)`, where the table holds the sizes and then the addresses."""
    writer = FunctionWriter()

    def word(array: str, position: int) -> Operand:
        return writer.emit("ptr", f"getelementptr i64, ptr {array}, i64 {position}")

    def entry(position: int) -> Operand:
        return writer.emit("i64", f"load i64, {word('%table', position)}")

    longest = max((len(launch.arguments) + len(launch.kernel.sizes) for launch in launches), default=0)
    writer.entry.append(f"%arguments = alloca i64, i32 {longest}")
    for position, symbol in enumerate(sizes):
        writer.bind(symbol, entry(position))
    for launch in launches:
        count = writer.index(launch.kernel.workgroup_count, "i64")
        for condition in launch.conditions:
            count = writer.select(
                writer.binary("icmp sge", writer.index(condition, "i64"), 0), count, Operand("i64", "0")
            )
        positions = [*(len(sizes) + argument for argument in launch.arguments), *map(sizes.index, launch.kernel.sizes)]
        for number, position in enumerate(positions):
            writer.lines.append(f"store {entry(position)}, {word('%arguments', number)}")
        writer.lines.append(f"call void @pool_launch(ptr %pool, ptr @{launch.kernel.name}, ptr %arguments, {count})")
    declarations = [
        f"declare void @{name}(ptr, i64, ptr)" for name in dict.fromkeys(launch.kernel.name for launch in launches)
    ]
    plan = f"define void @plan(ptr %table, ptr %pool) {{\n{writer.body()}\n}}"
    return "\n".join(["declare void @pool_launch(ptr, ptr, ptr, i64)", *declarations, plan])


class _Function:
    """A function whose first argument is the pool's state."""

    def __init__(self, module: ir.Module, name: str, *arguments: ir.Type) -> None:
        self.function = ir.Function(module, ir.FunctionType(_VOID, [_POINTER, *arguments]), name)
        self.pool, *self.arguments = self.function.args
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._pause, self._futex_number = _SYSTEMS[module.triple.split("-")[0]]
        self._time = self.builder.alloca(_WORD, 2)

    def word(self, word: Word, thread: ir.Value | None = None) -> ir.Value:
        position = (
            _WORD(word)
            if thread is None
            else self.builder.add(_WORD(word), self.builder.mul(thread, _WORD(LINE_WORDS)))
        )
        return self.builder.gep(self.pool, [position], source_etype=_WORD)

    def get(self, word: Word, thread: ir.Value | None = None) -> ir.Value:
        return self.builder.load_atomic(self.word(word, thread), "seq_cst", 8, typ=_WORD)

    def exchange(self, word: Word, value: int) -> ir.Value:
        return self.builder.atomic_rmw("xchg", self.word(word), _WORD(value), "seq_cst")

    def add(self, word: Word, amount: int, thread: ir.Value | None = None) -> ir.Value:
        return self.builder.atomic_rmw("add", self.word(word, thread), _WORD(amount), "seq_cst")

    def test(self, left: ir.Value, relation: str, right: ir.Value | int) -> ir.Value:
        return self.builder.icmp_signed(relation, left, _WORD(right) if isinstance(right, int) else right)

    @contextlib.contextmanager
    def count_while(self, condition: Callable[[ir.Value], ir.Value]) -> Iterator[ir.Value]:
        """Yields the number of rounds so far, which is also what `condition` gets."""
        builder, before = self.builder, self.builder.block
        head, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        rounds = builder.phi(_WORD)
        rounds.add_incoming(_WORD(0), before)
        builder.cbranch(condition(rounds), body, done)
        builder.position_at_end(body)
        yield rounds
        rounds.add_incoming(builder.add(rounds, _WORD(1)), builder.block)
        builder.branch(head)
        builder.position_at_end(done)

    def call(self, name: str, *arguments: ir.Value, result: ir.Type = _VOID) -> ir.Value:
        module, kind = self.function.module, ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)

    def nanoseconds(self) -> ir.Value:
        builder = self.builder
        self.call("clock_gettime", _WORD(_MONOTONIC_CLOCK), self._time)
        seconds, rest = (builder.load(builder.gep(self._time, [_WORD(n)])) for n in range(2))
        return builder.add(builder.mul(seconds, _WORD(10**9)), rest)

    def _futex(self, flag: Word, operation: int, value: int) -> None:
        self.call("syscall", _WORD(self._futex_number), self.word(flag), _WORD(operation), _WORD(value), _WORD(0))

    def wait_while(self, condition: Callable[[], ir.Value], flag: Word, yields: bool) -> None:
        """Whoever makes the condition false must then `wake` the flag."""
        builder = self.builder
        with builder.if_then(condition()):
            deadline = builder.add(self.nanoseconds(), _WORD(_SPIN_NANOSECONDS))
            with self.count_while(lambda _: condition()) as spins:
                self.call(*self._pause)
                with builder.if_then(self.test(builder.urem(spins, _WORD(_SPINS_PER_LOOK)), "==", _SPINS_PER_LOOK - 1)):
                    if yields:
                        self.call("sched_yield")
                    with builder.if_then(self.test(self.nanoseconds(), ">", deadline)):
                        self.exchange(flag, 1)
                        with builder.if_then(condition()):
                            self._futex(flag, _FUTEX_WAIT, 1)

    def wake(self, flag: Word) -> None:
        with self.builder.if_then(self.test(self.get(flag), "!=", 0)):
            self.exchange(flag, 0)
            self._futex(flag, _FUTEX_WAKE, 2**31 - 1)

    def run_kernel(self, kernel: ir.Value, arguments: ir.Value, workgroup: ir.Value, thread: ir.Value) -> None:
        scratch = self.builder.add(self.get(Word.SCRATCH), self.builder.mul(thread, _WORD(SCRATCH_BYTES)))
        function = self.builder.inttoptr(kernel, ir.PointerType(_KERNEL))
        self.builder.call(
            function, [self.builder.inttoptr(arguments, _POINTER), workgroup, self.builder.inttoptr(scratch, _POINTER)]
        )


def _define_drain(module: ir.Module) -> ir.Function:
    drain = _Function(module, "pool_drain", _WORD)
    builder, (thread,) = drain.builder, drain.arguments
    threads, kernel, arguments = map(drain.get, (Word.THREADS, Word.KERNEL, Word.ARGUMENTS))
    with drain.count_while(lambda distance: drain.test(distance, "<", threads)) as distance:
        owner = builder.urem(builder.add(thread, distance), threads)
        end = drain.get(Word.END, owner)
        with drain.count_while(lambda _: drain.test(drain.get(Word.NEXT, owner), "<", end)):
            workgroup = drain.add(Word.NEXT, 1, owner)
            with builder.if_then(drain.test(workgroup, "<", end)):
                drain.run_kernel(kernel, arguments, workgroup, thread)
    builder.ret_void()
    return drain.function


def _define_steer(module: ir.Module) -> ir.Function:
    """Gives the workers the caller's cores, less the one that it is on. If that leaves none, Linux changes nothing."""
    steer = _Function(module, "pool_steer")
    builder, mask, size = steer.builder, steer.builder.alloca(_WORD, _MASK_WORDS), _WORD(8 * _MASK_WORDS)
    core = builder.sext(steer.call("sched_getcpu", result=ir.IntType(32)), _WORD)
    with builder.if_then(builder.and_(steer.test(core, ">=", 0), steer.test(core, "!=", steer.get(Word.CORE)))):
        builder.store(core, steer.word(Word.CORE))
        steer.call("sched_getaffinity", _WORD(0), size, mask)
        word, bit = builder.gep(mask, [builder.udiv(core, _WORD(64))]), builder.urem(core, _WORD(64))
        builder.store(builder.and_(builder.load(word), builder.not_(builder.shl(_WORD(1), bit))), word)
        workers = builder.sub(steer.get(Word.THREADS), _WORD(1))
        with steer.count_while(lambda worker: steer.test(worker, "<", workers)) as worker:
            steer.call("sched_setaffinity", steer.get(Word.THREAD_ID, builder.add(worker, _WORD(1))), size, mask)
    builder.ret_void()
    return steer.function


def _define_launch(module: ir.Module, drain: ir.Function, steer: ir.Function) -> None:
    launch = _Function(module, "pool_launch", _POINTER, _POINTER, _WORD)
    builder, count, threads = launch.builder, launch.arguments[2], launch.get(Word.THREADS)
    kernel, arguments = (builder.ptrtoint(argument, _WORD) for argument in launch.arguments[:2])
    with builder.if_then(builder.or_(launch.test(count, "<=", 1), launch.test(threads, "==", 1))):
        with launch.count_while(lambda workgroup: launch.test(workgroup, "<", count)) as workgroup:
            launch.run_kernel(kernel, arguments, workgroup, _WORD(0))
        builder.ret_void()
    builder.call(steer, [launch.pool])
    with launch.count_while(lambda thread: launch.test(thread, "<", threads)) as thread:
        for word, edge in (Word.NEXT, thread), (Word.END, builder.add(thread, _WORD(1))):
            builder.store(builder.udiv(builder.mul(edge, count), threads), launch.word(word, thread))
    builder.store(kernel, launch.word(Word.KERNEL))
    builder.store(arguments, launch.word(Word.ARGUMENTS))
    launch.add(Word.EPOCH, 1)
    launch.wake(Word.WORKERS_SLEEP)
    builder.call(drain, [launch.pool, _WORD(0)])
    launch.add(Word.EPOCH, 1)
    launch.wait_while(lambda: launch.test(launch.get(Word.ACTIVE), "!=", 0), Word.CALLER_SLEEPS, yields=False)
    builder.ret_void()


def _define_work(module: ir.Module, drain: ir.Function) -> None:
    """A worker's loop. It never returns."""
    work = _Function(module, "pool_work", _WORD)
    builder, served, next_yield = work.builder, work.builder.alloca(_WORD), work.builder.alloca(_WORD)
    builder.store(_WORD(0), served)
    builder.store(_WORD(0), next_yield)

    with work.count_while(lambda _: ir.IntType(1)(1)):
        work.wait_while(lambda: work.test(work.get(Word.EPOCH), "==", builder.load(served)), Word.WORKERS_SLEEP, True)
        builder.store(epoch := work.get(Word.EPOCH), served)
        with builder.if_then(builder.trunc(epoch, ir.IntType(1))):
            # Joining comes before the second look, so the caller either waits for us or has closed the launch.
            work.add(Word.ACTIVE, 1)
            with builder.if_then(work.test(work.get(Word.EPOCH), "==", epoch)):
                builder.call(drain, work.function.args)
            with builder.if_then(work.test(work.add(Word.ACTIVE, -1), "==", 1)):
                work.wake(Word.CALLER_SLEEPS)
            with builder.if_then(work.test(now := work.nanoseconds(), ">", builder.load(next_yield))):
                work.call("sched_yield")
                builder.store(builder.add(now, _WORD(_NANOSECONDS_PER_YIELD)), next_yield)
    builder.ret_void()


@functools.cache
def pool_module(triple: str) -> str:
    module = ir.Module()
    module.triple = triple
    drain = _define_drain(module)
    _define_launch(module, drain, _define_steer(module))
    _define_work(module, drain)
    return "\n".join(map(str, module.functions))
