"""The PyTorch front end: graphs of ATen operators."""
