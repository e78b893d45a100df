"""Devices, timers, when to read them, and calibration."""
