"""Reads sacct records and event logs, and says where the time went."""
