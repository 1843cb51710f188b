"""A compile worker: reads jobs from standard input and writes code to standard output.

It runs as a script and imports only llvmlite. LLVM ends its process on an error, and holds one lock for all threads.
"""

import contextlib
import functools
import pickle
import signal
import sys

import llvmlite.binding as llvm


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


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt ends
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with contextlib.suppress(EOFError):
        while job := pickle.load(sys.stdin.buffer):
            pickle.dump(compile_module(*job), sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
