"""Where this process runs: its rank, its device and its peers."""
