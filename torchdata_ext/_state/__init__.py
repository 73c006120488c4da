"""The state protocol: takes the state of the user's objects, and brings them back to it."""
