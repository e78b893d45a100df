"""Cuts a model into regions, and writes each as a task and the whole as a program of them."""
