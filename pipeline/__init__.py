"""From raw logs to a served model. The stages are in `pipeline.api`."""
