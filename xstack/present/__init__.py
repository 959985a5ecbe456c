"""Pictures and printed summaries."""
