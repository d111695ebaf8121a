"""One table of the driver's calls, states and codes, run against the fake and the real driver."""
