"""Where keys and values are kept: slots, slabs, page tables and the overflow on the host."""
