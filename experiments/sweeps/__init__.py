"""Grid and random searches: trial generation, execution and comparison."""
