"""Graph passes, the memory plan, state and the Executor."""
