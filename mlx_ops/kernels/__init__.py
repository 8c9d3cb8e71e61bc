"""Kernel text, launch plans and backends. Internal: nothing here is public or imports an op."""
