"""A pod's network: the gate, and the probes and hooks that go through it."""
