"""A discrete-event simulator. Every decision is made by specpool.scheduling; only time, Redis and models are faked."""
