"""The target service: decides tokens."""
