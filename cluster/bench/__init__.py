"""`warmfront bench`: run a load, fit a simulated cluster to that run, and try other sizes on it."""
