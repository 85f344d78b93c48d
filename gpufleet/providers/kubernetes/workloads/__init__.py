"""From pods and their controllers to jobs."""
