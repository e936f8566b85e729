"""The asyncio service that runs the planner and serves clients."""
