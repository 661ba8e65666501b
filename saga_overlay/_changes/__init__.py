"""Changes that are not in a store yet, the reads that they rest on, and the merged view."""
