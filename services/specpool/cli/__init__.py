"""The specpool command, and the local launcher."""
