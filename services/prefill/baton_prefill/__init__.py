"""The prefill service: orders prompts and leases out their finished blocks."""
