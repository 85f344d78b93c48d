"""Runs the providers, and merges what they report into a Snapshot."""
