"""Memory, processes and sizes as the operating system offers them. Knows nothing of loaders."""
