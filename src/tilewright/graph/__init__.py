"""Graph IR: pure tensors with symbolic sizes, and the meaning of every op."""
