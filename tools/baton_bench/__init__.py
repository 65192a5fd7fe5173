"""`baton bench` and `baton plan`: measures a server, and simulates one."""
