"""From response formats and tools to a grammar that workers can be trusted with."""
