"""What ordinary programs get with no argument of ours."""
