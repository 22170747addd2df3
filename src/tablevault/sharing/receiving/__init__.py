"""Take another vault's records into this one."""
