"""Converts the files of versions 0.1 to 0.3. No other code knows what they held."""
