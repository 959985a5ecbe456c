"""Many fields, from one TOML recipe to one table."""
