"""What gpufleet remembers between runs."""
