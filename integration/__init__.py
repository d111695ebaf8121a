"""The throwaway node, and the tests, demo and benchmarks that run on it."""
