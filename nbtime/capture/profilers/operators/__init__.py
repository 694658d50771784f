"""`--ops`: operators with their times, FLOPs and bytes, and a device's idle time."""
