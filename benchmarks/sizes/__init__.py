"""The measurements of `make study`. Each public function gives rows of one table in data/."""
