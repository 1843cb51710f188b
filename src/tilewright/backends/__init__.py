"""Code generation through LLVM: one emitter, and what is particular to each family of targets."""
