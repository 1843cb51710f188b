"""A compile worker: reads calls from standard input and writes their results to standard output.

LLVM ends its process on an error, and holds one lock for all threads, as Python does. This runs as a script, so that
a worker that only runs LLVM imports nothing else. Its arguments are modules to import while it waits.
"""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import pkgutil
import select
import signal
import sys
import threading

import llvmlite.binding as llvm

_OBJECTS_PER_COLLECTION = 200_000  # at the default of 700, collecting is a fifth of the time of a ranking


@functools.cache
def _machine(triple: str, processor: str, features: str, level: int) -> llvm.TargetMachine:
    return llvm.Target.from_triple(triple).create_target_machine(processor, features, level, "pic", "default")


def compile_module(text: str, triple: str, processor: str, features: str, level: int, assembly: bool) -> bytes:
    machine = _machine(triple, processor, features, level)
    module = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\ntarget triple = "{triple}"\n{text}')
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module).encode() if assembly else bytes(machine.emit_object(module))


def _end_with_parent() -> None:
    """Even in the middle of a call. With no events asked for, only the closing of the pipe ends the wait."""
    (poll := select.poll()).register(sys.stdin, 0)
    poll.poll()
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt ends
    threading.Thread(target=_end_with_parent, daemon=True).start()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    for module in sys.argv[1:]:
        importlib.import_module(module)
    with contextlib.suppress(EOFError):
        while call := pickle.load(sys.stdin.buffer):
            function, arguments = pkgutil.resolve_name(call[0]), pickle.loads(call[1])
            pickle.dump(pickle.dumps(function(*arguments)), sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
