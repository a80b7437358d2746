"""What services say to each other, as plain data and on the wire."""
