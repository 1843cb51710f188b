"""Thread IR to SPIR-V, within the part of it that wgpu reads."""
