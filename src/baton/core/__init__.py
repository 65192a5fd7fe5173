"""Decisions without effects: no torch, gRPC, asyncio, clock or randomness."""
