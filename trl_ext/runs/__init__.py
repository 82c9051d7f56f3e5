"""What keeps a run whole: its folder, its fingerprint, its settings and its stream of rows."""
