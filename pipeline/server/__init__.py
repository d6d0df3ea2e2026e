"""`xfm serve`: starts TF Serving, or a built-in server that implements its protocol."""
