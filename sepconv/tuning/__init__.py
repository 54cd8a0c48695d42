"""`sepconv tune`, and the table of its results that `auto` follows."""
