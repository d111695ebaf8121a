"""A container's plan, phase and failure policy, and how our processes talk to each other."""
