"""Dispatch creation: from a graph of tensors to a list of calls on flat buffers."""
