"""Lowering configs: what they are, which are legal, and which is likely to be fastest."""
