"""Many calls at once, on threads or on an event loop. It knows nothing of loaders."""
