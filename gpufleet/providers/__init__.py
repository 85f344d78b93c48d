"""The built-in providers, a folder each."""
