"""`baton plan`: a simulated fleet that runs the real batcher and policies, and a search for the cheapest set-up."""
