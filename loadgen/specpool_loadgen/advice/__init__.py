"""Whether drafts pay, which one, and how many of each."""
