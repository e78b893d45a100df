"""Starts and supervises workers, in their environments and on their devices."""
