"""Talk to the workload: its agents, its hooks and its control directory."""
