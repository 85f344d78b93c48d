"""Launching a task through sbatch."""
