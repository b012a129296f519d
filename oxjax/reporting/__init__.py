"""What a run shows its user: the banner, the records and their dashboards, and the report."""
