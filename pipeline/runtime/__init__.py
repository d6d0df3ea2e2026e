"""Files, threads, the console, the libraries, and all that is process-wide."""
