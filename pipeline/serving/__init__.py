"""SavedModel export, batch scoring and batch recommendation."""
