"""The protocols over which load is sent."""
