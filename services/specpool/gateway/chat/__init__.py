"""Conversations: rendering them for a model, and reading reasoning and tool calls out of its answer."""
