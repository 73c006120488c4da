"""The reading service's side: from a graph of DataPipes to a plan, and that graph's epochs."""
