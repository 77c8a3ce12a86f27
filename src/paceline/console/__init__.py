"""What paceline writes to a terminal: its log, its loading bar, and sizes in words."""
