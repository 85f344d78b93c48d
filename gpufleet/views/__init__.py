"""What the dashboard and `--once` both show: plain functions over a Snapshot, with no Textual or Rich."""
