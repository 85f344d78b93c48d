"""What is known of GPU models, and the user's own rates for them."""

from gpufleet.catalogs.gpus import known_names, matches, mig_size, rate_for, spec, with_rates

__all__ = ["known_names", "matches", "mig_size", "rate_for", "spec", "with_rates"]
