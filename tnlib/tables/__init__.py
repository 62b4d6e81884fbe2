"""Tables as users have them: CSV files, data frames, and the text in their cells."""
