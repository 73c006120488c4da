"""Looks at the user's objects without running them: what they own, digests, and what has changed."""
