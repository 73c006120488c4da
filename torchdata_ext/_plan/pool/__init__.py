"""A pool: any worker loads any sample, and several share a batch."""
