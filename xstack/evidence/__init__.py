"""What stands behind a candidate: null searches, error control, bundles and verdicts."""
