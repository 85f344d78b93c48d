"""Base classes for providers of rented machines."""
