"""MLflow runs, the model registry and the HTML report."""
