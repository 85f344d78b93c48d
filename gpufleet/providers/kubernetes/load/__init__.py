"""Measured load, from dcgm-exporter."""
