"""The OpenAI routes. They translate to and from what gRPC uses too, and decide nothing."""
