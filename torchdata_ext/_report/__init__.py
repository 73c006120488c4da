"""What a loader tells its user: statistics, explanations and warnings."""
