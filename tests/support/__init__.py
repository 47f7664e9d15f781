"""Models, processes and references that the tests share."""
