"""Any source of texts becomes one shape of table."""
