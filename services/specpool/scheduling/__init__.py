"""Policy on plain integers: no I/O, no clock, no tensors."""
