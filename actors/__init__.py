"""One replica: the step loop, its scheduler, and the model that it runs."""
