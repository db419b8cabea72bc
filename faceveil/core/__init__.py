"""Templates, attributes, errors, the cache and parallel execution."""
