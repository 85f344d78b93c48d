"""Launching a task as a Job: working out its objects, creating them, and delivering its files."""
