"""The file of a saved model. docs/deployment.md specifies it. Nothing here imports the compiler."""
