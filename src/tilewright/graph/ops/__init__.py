"""The op library. Each op has its meaning here, once; front ends only translate to it."""
