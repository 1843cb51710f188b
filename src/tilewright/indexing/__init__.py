"""Index arithmetic, index maps and layouts. Nothing here knows about tensors or hardware."""
