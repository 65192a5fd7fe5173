"""The scheduler: fronts, text, admission, placement and the fleet."""
