"""MiniLLM beside other ways to distil."""
