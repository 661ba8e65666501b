"""Values that every layer shares: errors, results, paths and limits."""
