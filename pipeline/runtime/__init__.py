"""Infrastructure: file access, threads, Beam, the console, and process-wide settings."""
