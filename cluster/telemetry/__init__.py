"""What an operator can see: log lines, metrics, and the recent history that the dashboard plots."""
