"""One voice: the MLflow run, the start summary, and silence on the other ranks."""
