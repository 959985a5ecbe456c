"""Motion models and their template banks."""
