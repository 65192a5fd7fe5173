"""What Baton's services share."""
