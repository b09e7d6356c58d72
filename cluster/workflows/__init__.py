"""Workflows: named graphs of generations and functions, from the config."""
