"""Follow-up, refinement, merging and vetting of tracks."""
