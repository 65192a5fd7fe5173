"""Who runs what, and when. Pure: events go in and decisions come out, with no I/O, clock or randomness."""
