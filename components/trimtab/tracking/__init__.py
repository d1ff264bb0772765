"""Records runs in MLflow, and reports on them in HTML and through a webhook."""
