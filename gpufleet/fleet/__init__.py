"""Runs the providers, merges a Snapshot, finds problems, performs actions and keeps state."""
